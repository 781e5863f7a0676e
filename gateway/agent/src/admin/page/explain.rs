//! The explain box. Its form has no `action`, so it comes back to the page under any prefix.

use byway_api::text::plain;
use hyper::Uri;
use maud::{Markup, html};

use super::words;
use crate::admin::{Shared, explain::Question};

pub async fn render(uri: &Uri, shared: &Shared) -> Markup {
    let question = Question::of(uri);
    let answer = if question.is_blank() {
        None
    } else {
        Some(question.answer(shared).await)
    };
    html! {
        section #explain {
            h2 { "Explain a connection" }
            form {
                label {
                    "From a pod, its address, or host"
                    input name="source" value=(plain(&question.source)) placeholder="argocd/repo-server" spellcheck="false" required;
                }
                label {
                    "To a name or an address"
                    input name="destination" value=(plain(&question.destination)) placeholder="git.example.com:22" spellcheck="false" required;
                }
                // The browser scrolls to what has the focus.
                button autofocus[answer.is_some()] { "Explain" }
            }
            @match &answer {
                Some(Ok(explanation)) => pre { (explanation) },
                Some(Err(unanswered)) => p .problem.bad { (words::message(&unanswered.why)) },
                None => {},
            }
        }
    }
}
