//! Which route a connection gets, which others came close, and what becomes of it.

mod contest;
mod outcome;
mod reasons;

pub use self::{
    contest::{Attempt, Contest, Dialled, Entry, Loss, World, names_at},
    outcome::{Cause, Outcome, Verdict, best_exit},
};
