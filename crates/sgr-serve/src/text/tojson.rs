//! The `tojson` filter of transformers, which is Python's `json.dumps` and not Jinja's HTML-safe one.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

pub fn tojson_filter(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(Error::new(ErrorKind::InvalidOperation, "separators must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    JsonFormatter { indent, comma, colon, ensure_ascii, sort_keys }.format_value(value, 0)
}

/// Formats `value` with the filter's default options.
pub fn format_json(value: &serde_json::Value) -> String {
    let formatter =
        JsonFormatter { indent: None, comma: ", ", colon: ": ", ensure_ascii: false, sort_keys: false };
    formatter
        .format_value(&super::template::to_template_value(value, &str::to_owned), 0)
        .expect("JSON can be written as JSON")
}

/// Python's `repr`.
fn format_python_float(number: f64) -> String {
    let scientific = format!("{number:e}");
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse().ok()?))) {
        None => scientific.replace("inf", "Infinity"),
        Some((_, -4..16)) if number.fract() == 0.0 => format!("{number:.1}"),
        Some((_, -4..16)) => number.to_string(),
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
    }
}

struct JsonFormatter<'a> {
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonFormatter<'_> {
    fn format_value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::None => Ok("null".into()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number if value.is_integer() => Ok(value.to_string()),
            ValueKind::Number => f64::try_from(value.clone()).map(format_python_float),
            ValueKind::String => Ok(self.quote_string(value)),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.format_value(&item, depth + 1));
                Ok(format!("[{}]", self.join_items(items.collect::<Result<_, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| {
                    Ok(self.quote_string(key)
                        + self.colon
                        + &self.format_value(&value.get_item(key)?, depth + 1)?)
                });
                Ok(format!("{{{}}}", self.join_items(entries.collect::<Result<_, Error>>()?, depth)))
            }
            kind => Err(Error::new(ErrorKind::InvalidOperation, format!("{kind} cannot be written as JSON"))),
        }
    }

    fn join_items(&self, items: Vec<String>, depth: usize) -> String {
        match self.indent {
            Some(width) if !items.is_empty() => {
                let [outer, inner] =
                    [depth, depth + 1].map(|depth| format!("\n{}", " ".repeat(width * depth)));
                format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
            }
            _ => items.join(self.comma),
        }
    }

    fn quote_string(&self, value: &Value) -> String {
        let quoted = serde_json::Value::from(value.to_string()).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape_unit = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape_unit).collect()
    }
}
