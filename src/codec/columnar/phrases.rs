//! Stores text from a small vocabulary as one code for each word. Touches only memory.
//!
//! zstd spends most of its time looking for repeats, and in such text they all begin and end at spaces. A *word* here
//! includes the space or the terminator after it.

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

#[derive(Clone, Copy)]
struct Word {
    start: u32,
    end: u32,
    uses: u32,
    code: u8,
    place: u32,
}

impl Phrases {
    /// `text` must be empty or end with the terminator.
    pub fn write(&mut self, text: &mut Vec<u8>, terminator: u8, writer: &mut PayloadWriter) {
        let Self { dictionary, ends, numbers, codes, places, vocabulary } = self;
        find_either(text, b' ', terminator, ends);
        text.extend([0; SLACK_BYTES]);
        dictionary.reset(ends.len() / 2);
        let mut words: Vec<Word> = Vec::new();
        let mut start = 0;
        numbers.clear();
        numbers.extend(ends.iter().map(|&last| {
            let (number, is_new) = dictionary.find_or_add(text, start as usize..last as usize + 1);
            if is_new {
                words.push(Word { start, end: last + 1, uses: 0, code: RARE_FIRST_TIME, place: 0 });
            }
            words[number as usize].uses += 1;
            start = last + 1;
            number as u32
        }));
        text.truncate(text.len() - SLACK_BYTES);

        let mut by_uses: Vec<_> = (0..words.len()).collect();
        if by_uses.len() > COMMON_WORDS {
            by_uses.select_nth_unstable_by_key(COMMON_WORDS, |&number| std::cmp::Reverse(words[number].uses));
        }
        vocabulary.clear();
        for (code, number) in (0..RARE_AGAIN).zip(by_uses) {
            words[number].code = code;
            vocabulary.extend_from_slice(&text[words[number].start as usize..words[number].end as usize]);
        }
        codes.clear();
        places.clear();
        let mut rare_words = 0;
        codes.extend(numbers.iter().map(|&number| {
            let word = &mut words[number as usize];
            let code = word.code;
            if code == RARE_AGAIN {
                places.push(word.place.into());
            } else if code == RARE_FIRST_TIME {
                vocabulary.extend_from_slice(&text[word.start as usize..word.end as usize]);
                *word = Word { code: RARE_AGAIN, place: rare_words, ..*word };
                rare_words += 1;
            }
            code
        }));
        writer.text_bytes += text.len() - vocabulary.len();
        writer.description(&(text.len(), codes.len()));
        writer.text(vocabulary);
        writer.digits(codes, 256);
        writer.numbers(places);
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
