/// Repeats `rows` to a size that the codec takes, with other digits each time.
pub fn grow(rows: &[u8]) -> Vec<u8> {
    let mut state = 1u32;
    let vary = |&byte: &u8| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        if (b'3'..=b'9').contains(&byte) { b'0' + ((state >> 24) % 10) as u8 } else { byte }
    };
    rows.iter().cycle().take(6000).map(vary).collect()
}
