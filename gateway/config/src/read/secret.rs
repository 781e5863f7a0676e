//! `{secret: NAME}` and `{file: PATH}`. No error repeats a key or a value, since users paste the
//! secret itself here.

use std::path::Path;

use super::reader::Reader;
use crate::{
    Diagnostic, SecretSource,
    labels::is_subdomain,
    wording::{closest, lookalike},
    yaml::{Node, Value},
};

/// `holds` completes "a Secret that holds ...".
pub fn source(reader: &mut Reader, field: &str, holds: &str, node: &Node) -> Option<SecretSource> {
    let is_in_configmap = reader.source.configmap.is_some();
    let or_file = match is_in_configmap {
        true => String::new(),
        false => format!(", or else `{field}: {{file: PATH}}`"),
    };
    let only_pair = match &node.value {
        Value::Map(pairs) if pairs.len() == 1 => pairs[0].0.text().zip(Some(&pairs[0].1)),
        _ => None,
    };
    // With another space after its colon, a pair is one piece of text.
    let odd_character = (only_pair.map(|(key, _)| key).or(node.text())).and_then(lookalike);
    let why = match only_pair {
        _ if let Some(why) = odd_character => why.about(format!("`{field}`")),
        Some(("secret", value)) => {
            let name = reader.value(&format!("{field}.secret"), value, secret_name);
            return name.map(SecretSource::Secret);
        }
        Some(("file", value)) if !is_in_configmap => {
            let beside = reader.source.file.clone().unwrap_or_default();
            let path = reader.value(&format!("{field}.file"), value, |it| path(it, &beside));
            return path.map(SecretSource::File);
        }
        Some(("file", _)) => invalid!(
            "`{field}`: a ConfigMap cannot name a file, or whoever edits it could have the node's \
             files read";
            "write `{{secret: NAME}}`, for a Secret that holds {holds}"
        ),
        other => match other.and_then(|(key, _)| closest(key, ["secret", "file"])) {
            Some(guess) => diagnostic!(
                UNKNOWN_FIELD: "`{field}` has an unknown field, did you mean `{guess}`?"
            ),
            None => diagnostic!(
                INLINE_SECRET: "`{field}` says where a secret is kept, and never holds it";
                "write `{field}: {{secret: NAME}}`, for a Secret that holds {holds}{or_file}"
            ),
        },
    };
    reader.error(node, why);
    reader.skip(node);
    None
}

pub fn secret_name(text: &str) -> Result<String, Diagnostic> {
    if is_subdomain(text) {
        return Ok(text.to_owned());
    }
    Err(invalid!(
        "this cannot name a Secret";
        "write the name alone of one in byway's own namespace, in lower-case letters, digits, `-` \
         and dots"
    ))
}

/// A relative path starts at the directory of the file `beside`.
fn path(text: &str, beside: &str) -> Result<String, Diagnostic> {
    let is_relative = Path::new(text).is_relative();
    // A key in base64 ends in `=`, and may start with `/`.
    if text.contains('\n') || text.ends_with('=') || (is_relative && text.contains([':', '@', '=']))
    {
        return Err(diagnostic!(
            INLINE_SECRET: "this looks like a file's content";
            "save it in a file, and write that file's path"
        ));
    }
    if text.starts_with(['~', '$']) {
        return Err(invalid!("no shell expands this path"; "write it in full"));
    }
    let directory = Path::new(beside).parent().unwrap_or(Path::new(""));
    Ok(directory.join(text).to_string_lossy().into_owned())
}
