//! A repository at one commit. All tasks read one bare mirror of it, and none has a checkout.

mod command;
mod mirror;
mod publish;
mod tree;

pub use command::{Git, file_of};
pub use mirror::Mirror;
pub use tree::Tree;

pub fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub fn is_ref_name(text: &str) -> bool {
    !text.starts_with(['-', '+']) && gix_validate::reference::name_partial(text.into()).is_ok()
}
