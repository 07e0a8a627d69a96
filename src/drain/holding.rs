//! Why an operator's order cannot be carried out.

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("is not draining; start with `drainkeeper drain`")]
    NotDraining,
    #[error("is being deleted, which cannot be undone")]
    Deleted,
    #[error("is not listed by any service; list it again to bring it back")]
    Removed,
}
