//! Lines: a request's target, a rule for hosts, a credential, and an answer that may repeat it.
#![no_main]

use leasefs_broker::fuzzing::{Mask, destination};
use leasefs_schema::network::{Destination, HostRule};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let [target, rule, secret, answer] = input.splitn(4, '\n').collect::<Vec<_>>()[..] else { return };
    if let Some((to, _)) = target.parse().ok().as_ref().and_then(destination) {
        // What is judged is what goes on the record and into a CONNECT.
        let shown = to.to_string();
        assert!(shown.bytes().all(|byte| byte.is_ascii_graphic() && !b"/@\\%".contains(&byte)));
        assert_eq!(destination(&shown.parse().unwrap()).map(|(again, _)| again), Destination::new(to.host(), to.port));
        if let Ok(rule) = HostRule::try_from(rule.to_owned()) {
            assert_eq!(HostRule::try_from(String::from(rule.clone())).unwrap().names(&to), rule.names(&to));
        }
    }
    if !secret.is_empty() && !secret.contains('*') {
        let mut mask = Mask::new(vec![secret.into()]);
        let mut passed: Vec<u8> = answer.as_bytes().chunks(3).flat_map(|chunk| mask.next(chunk)).collect();
        passed.extend(mask.rest());
        assert!(
            passed.len() == answer.len() && !passed.windows(secret.len()).any(|window| window == secret.as_bytes())
        );
    }
});
