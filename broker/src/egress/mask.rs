//! Keeps a server that repeats a credential from showing it to the sandbox.

/// Overwrites secrets in a stream. It holds back only what could be the start of one.
pub struct Mask {
    secrets: Vec<Vec<u8>>,
    held: Vec<u8>,
}

impl Mask {
    pub fn new(secrets: Vec<Vec<u8>>) -> Self {
        Self { secrets, held: Vec::new() }
    }

    pub fn whole(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        for secret in &self.secrets {
            while let Some(at) =
                memchr::memmem::find(&bytes, secret).filter(|_| secret.iter().any(|&byte| byte != b'*'))
            {
                bytes[at..at + secret.len()].fill(b'*');
            }
        }
        bytes
    }

    pub fn next(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut bytes = self.whole([&self.held, chunk].concat());
        let started = |secret: &Vec<u8>| (1..secret.len()).rev().find(|&len| bytes.ends_with(&secret[..len]));
        let unsure = self.secrets.iter().filter_map(started).max().unwrap_or(0);
        self.held = bytes.split_off(bytes.len() - unsure);
        bytes
    }

    pub fn rest(self) -> Vec<u8> {
        self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_however_it_is_cut() {
        for len in 1..20 {
            let mut mask = Mask::new(vec![b"sesame".into()]);
            let passed: Vec<u8> =
                b"a sesesame, b\n sesame ses".chunks(len).flat_map(|chunk| mask.next(chunk)).collect();
            assert_eq!((&passed[..], &mask.rest()[..]), (&b"a se******, b\n ****** "[..], &b"ses"[..]));
        }
    }
}
