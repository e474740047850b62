//! Finds the leaf values in an output, which its grammar guarantees to be valid JSON or a prefix of it.

use std::ops::Range;

use sgr_grammar::ToolCalls;

#[derive(Debug, PartialEq)]
pub struct Leaf {
    /// The index of the tool call whose arguments contain it.
    pub call_index: Option<usize>,
    pub pointer: String,
    /// Its byte range, including quotes. For an array or an object, only the closing bracket.
    pub span: Range<usize>,
    pub is_container: bool,
}

/// An open object's latest key, or an open array's latest index.
enum PathSegment {
    Key(Option<String>),
    Index(usize),
}

pub fn find_in_value(text: &str) -> Vec<Leaf> {
    let mut leaves = Vec::new();
    scan_value(text, 0, None, &mut leaves);
    leaves
}

pub fn find_in_tool_calls(text: &str) -> Vec<Leaf> {
    let find_end = |start: usize, marker: &str| Some(start + text[start..].find(marker)? + marker.len());
    let (mut leaves, mut offset, mut call_index) = (Vec::new(), 0, 0);
    while let Some(start) =
        find_end(offset, ToolCalls::OPEN).and_then(|open| find_end(open, ToolCalls::AFTER_NAME))
    {
        offset = scan_value(text, start, Some(call_index), &mut leaves);
        call_index += 1;
    }
    leaves
}

/// Scans the value at `offset`, and returns its end offset. A truncated string or keyword is omitted.
fn scan_value(text: &str, mut offset: usize, call_index: Option<usize>, leaves: &mut Vec<Leaf>) -> usize {
    let mut path = Vec::new();
    while let Some(byte) = text.as_bytes().get(offset) {
        let start = offset;
        offset += 1;
        match (byte, path.last_mut()) {
            (b'{', _) => path.push(PathSegment::Key(None)),
            (b'[', _) => path.push(PathSegment::Index(0)),
            (b'}' | b']', _) => {
                path.pop();
                leaves.push(Leaf {
                    call_index,
                    pointer: format_pointer(&path),
                    span: start..offset,
                    is_container: true,
                });
            }
            (b',', Some(PathSegment::Key(key))) => *key = None,
            (b',', Some(PathSegment::Index(index))) => *index += 1,
            (b':' | b' ' | b'\t' | b'\r' | b'\n', _) => {}
            (_, segment) => {
                let mut values =
                    serde_json::Deserializer::from_str(&text[start..]).into_iter::<serde_json::Value>();
                let Some(Ok(value)) = values.next() else { return text.len() };
                offset = start + values.byte_offset();
                match segment {
                    Some(PathSegment::Key(key @ None)) => {
                        *key = value.as_str().map(|name| name.replace('~', "~0").replace('/', "~1"))
                    }
                    _ => leaves.push(Leaf {
                        call_index,
                        pointer: format_pointer(&path),
                        span: start..offset,
                        is_container: false,
                    }),
                }
            }
        }
        if path.is_empty() {
            break;
        }
    }
    offset
}

fn format_pointer(path: &[PathSegment]) -> String {
    let format_segment = |segment: &PathSegment| match segment {
        PathSegment::Key(key) => format!("/{}", key.as_deref().unwrap_or_default()),
        PathSegment::Index(index) => format!("/{index}"),
    };
    path.iter().map(format_segment).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_scalars(text: &str, leaves: Vec<Leaf>) -> String {
        let format_leaf = |leaf: Leaf| {
            format!(
                "{}{}={};",
                leaf.call_index.map_or(String::new(), |call_index| call_index.to_string()),
                leaf.pointer,
                &text[leaf.span]
            )
        };
        leaves.into_iter().filter(|leaf| !leaf.is_container).map(format_leaf).collect()
    }

    #[test]
    fn complete_scalars_have_correct_pointers() {
        for (text, expected) in [
            ("-1.5e3", "=-1.5e3;"),
            (
                r#"{"a/~\u0062" : [true, {}, [], {"": "é\",:"} ,null], "n":1}"#,
                r#"/a~1~0b/0=true;/a~1~0b/3/="é\",:";/a~1~0b/4=null;/n=1;"#,
            ),
            (r#"[1, "abc"#, "/0=1;"),
            ("[1, tr", "/0=1;"),
        ] {
            assert_eq!(format_scalars(text, find_in_value(text)), expected);
        }
        let format_call = |arguments| {
            format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>\n")
        };
        let text = format!("[1] {}{}", format_call(r#"{"a": "<tool_call>"}"#), format_call(r#"{"b": 2}"#));
        assert_eq!(format_scalars(&text, find_in_tool_calls(&text)), r#"0/a="<tool_call>";1/b=2;"#);
    }
}
