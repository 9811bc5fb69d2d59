//! Stores text from a small vocabulary as one code for each word. Touches only memory.
//!
//! zstd spends most of its time looking for repeats, and in such text they all begin and end at spaces. A *word* here
//! includes the space or the terminator after it.

use std::ops::Range;

use super::dictionary::Dictionary;
use super::print::copy_block;
use super::scan::{SLACK_BYTES, find_either};
use super::streams::{PayloadReader, PayloadWriter};

/// So many words have a code of their own. Any other has one of the two codes below.
const COMMON_WORDS: usize = 254;
/// The word's place among the rare words follows, in a list of its own.
const RARE_AGAIN: u8 = 254;
/// The word is the next of the rare words.
const RARE_FIRST_TIME: u8 = 255;
const WORD_BLOCK_BYTES: usize = 16;

/// Scratch space, for writing and for reading.
#[derive(Default)]
pub struct Phrases {
    dictionary: Dictionary,
    ends: Vec<u32>,
    numbers: Vec<u32>,
    codes: Vec<u8>,
    places: Vec<i64>,
    /// The common words, and then the rare ones.
    vocabulary: Vec<u8>,
}

/// How one of the text's distinct words is written.
#[derive(Clone, Copy)]
struct Spelling {
    /// `RARE_AGAIN` for any rare word.
    code: u8,
    place: u32,
}

impl Phrases {
    /// Fills `numbers`, and returns where each distinct word lies.
    #[inline(never)]
    fn number_words(&mut self, text: &[u8]) -> Vec<Range<usize>> {
        let Self { dictionary, ends, numbers, .. } = self;
        dictionary.reset(ends.len() / 2);
        numbers.resize(ends.len(), 0);
        let mut words = Vec::new();
        let mut start = 0;
        for (&last, number) in ends.iter().zip(numbers) {
            let word = start..last as usize + 1;
            start = word.end;
            let (found, is_new) = dictionary.find_or_add(text, word.clone());
            *number = found as u32;
            if is_new {
                words.push(word);
            }
        }
        words
    }

    /// Fills `vocabulary`, and returns each word's spelling.
    #[inline(never)]
    fn spell_words(&mut self, text: &[u8], words: &[Range<usize>]) -> Vec<Spelling> {
        let mut uses = vec![0u32; words.len()];
        self.numbers.iter().for_each(|&number| uses[number as usize] += 1);
        let mut by_uses: Vec<_> = (0..words.len()).collect();
        if by_uses.len() > COMMON_WORDS {
            by_uses.select_nth_unstable_by_key(COMMON_WORDS, |&number| std::cmp::Reverse(uses[number]));
        }
        let mut spellings = vec![Spelling { code: RARE_AGAIN, place: 0 }; words.len()];
        self.vocabulary.clear();
        for (code, number) in (0..RARE_AGAIN).zip(by_uses) {
            spellings[number].code = code;
            self.vocabulary.extend_from_slice(&text[words[number].clone()]);
        }
        let rare = spellings.iter_mut().zip(words).filter(|(spelling, _)| spelling.code == RARE_AGAIN);
        for (place, (spelling, word)) in (0..).zip(rare) {
            spelling.place = place;
            self.vocabulary.extend_from_slice(&text[word.clone()]);
        }
        spellings
    }

    /// Fills `codes` and `places`, without a branch on whether a word is rare.
    #[inline(never)]
    fn code_words(&mut self, spellings: &[Spelling]) {
        let Self { numbers, codes, places, .. } = self;
        codes.resize(numbers.len(), 0);
        places.resize(numbers.len(), 0);
        let all_places = &mut places[..];
        let mut place_count = 0;
        // Words are numbered as they first appear.
        let mut seen_count = 0;
        for (&number, out) in numbers.iter().zip(codes) {
            let Spelling { code, place } = spellings[number as usize];
            let is_first = number >= seen_count;
            let is_rare = code == RARE_AGAIN;
            seen_count = seen_count.max(number + 1);
            *out = code + (RARE_FIRST_TIME - RARE_AGAIN) * u8::from(is_rare & is_first);
            all_places[place_count] = place.into();
            place_count += usize::from(is_rare & !is_first);
        }
        places.truncate(place_count);
    }

    /// `text` must be empty or end with the terminator.
    pub fn write(&mut self, text: &mut Vec<u8>, terminator: u8, writer: &mut PayloadWriter) {
        find_either(text, b' ', terminator, &mut self.ends);
        text.extend([0; SLACK_BYTES]);
        let words = self.number_words(text);
        text.truncate(text.len() - SLACK_BYTES);
        let spellings = self.spell_words(text, &words);
        self.code_words(&spellings);
        writer.text_bytes += text.len() - self.vocabulary.len();
        writer.description(&(text.len(), self.codes.len()));
        writer.vocabulary(&self.vocabulary);
        writer.digits(&self.codes, 256);
        writer.numbers(&self.places);
    }

    pub fn read(&mut self, reader: &mut PayloadReader<'_>, terminator: u8, text: &mut Vec<u8>) -> Option<()> {
        let Self { ends, codes, places, vocabulary, .. } = self;
        let (text_bytes, word_count): (usize, usize) = reader.description().filter(|(bytes, words)| words <= bytes)?;
        reader.text(vocabulary)?;
        reader.spend_text_budget(text_bytes.checked_sub(vocabulary.len())?)?;
        reader.digits(word_count, 256, codes)?;
        reader.numbers(codes.iter().filter(|&&code| code == RARE_AGAIN).count(), places)?;
        find_either(vocabulary, b' ', terminator, ends);
        vocabulary.extend([0; WORD_BLOCK_BYTES]);
        ends.iter_mut().for_each(|end| *end += 1);
        ends.insert(0, 0);

        text.resize(text_bytes, 0);
        let mut places = places.iter();
        let mut rare_words = COMMON_WORDS..;
        let mut filled = 0;
        for &code in &*codes {
            let index = match code {
                RARE_AGAIN => usize::try_from(*places.next()?).ok()?.checked_add(COMMON_WORDS)?,
                RARE_FIRST_TIME => rare_words.next()?,
                common => common.into(),
            };
            let &[start, end] = ends.get(index..)?.first_chunk()?;
            copy_block::<WORD_BLOCK_BYTES>(
                &vocabulary[start as usize..],
                text.get_mut(filled..)?,
                (end - start) as usize,
            )?;
            filled += (end - start) as usize;
        }
        (filled == text_bytes).then_some(())
    }
}
