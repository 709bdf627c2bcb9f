//! What has to hold of a relayed request before fuser sees it, since fuser trusts its kernel.

const HEADER_BYTES: usize = 40;
const WRITE: usize = 16;
const IOCTL: usize = 39;

/// Whether the lengths that it states are the ones that it has.
pub fn is_well_formed(request: &[u8]) -> bool {
    let number = |at: usize| Some(u32::from_ne_bytes(*request.get(at..)?.first_chunk()?) as usize);
    // Where the length of the data is stated, and where the data starts.
    let data = match number(4) {
        Some(WRITE) => Some((16, 40)),
        Some(IOCTL) => Some((24, 32)),
        _ => None,
    };
    let has_its_data =
        |(stated, start)| number(HEADER_BYTES + stated).is_some_and(|len| HEADER_BYTES + start + len == request.len());
    request.len() >= HEADER_BYTES && number(0) == Some(request.len()) && data.is_none_or(has_its_data)
}
