//! Which route a connection gets, which others came close, and what becomes of it.

mod evaluation;
mod outcome;
mod reasons;
mod select;

pub use self::{
    evaluation::{Attempt, Dialled, Entry, Evaluation, Loss, World, names_at},
    outcome::{Cause, Outcome, Verdict},
    select::{Audience, Fate, Selection, Terms},
};
