//! Indexes a schema document, to resolve references and to compute the JSON pointers of errors.

use foldhash::HashMap;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use crate::error::{CompileError, CompileErrorKind, quote_excerpt};

/// Bounds every recursion over the document. `serde_json` parses nothing deeper.
const MAX_NESTING: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Draft {
    V4,
    V6,
    V7,
    V2019,
    V2020,
}

/// A subschema, with the resource against which its references resolve.
#[derive(Clone, Copy)]
pub struct SchemaLocation<'a> {
    pub schema: &'a Value,
    resource: usize,
}

pub struct Document<'a> {
    root: &'a Value,
    pub draft: Draft,
    resources: Vec<(Url, &'a Value)>,
    resource_by_schema: HashMap<*const Value, usize>,
    anchors: HashMap<(usize, &'a str), &'a Value>,
    resource_by_url: HashMap<Url, usize>,
    /// The number of declarations of each `$dynamicAnchor`.
    dynamic_anchor_counts: HashMap<&'a str, usize>,
}

impl<'a> Document<'a> {
    pub fn new(root: &'a Value) -> Result<Self, CompileError> {
        let dialect = root.get("$schema").and_then(Value::as_str).unwrap_or_default();
        if ["draft-00", "draft-01", "draft-02", "draft-03"].iter().any(|draft| dialect.contains(draft)) {
            let kind = CompileErrorKind::Unsupported {
                subject: quote_excerpt(dialect),
                suggestion: "use draft 4 or later",
            };
            return Err(CompileError { pointer: Some("/$schema".into()), kind });
        }
        let drafts = [
            ("draft-04", Draft::V4),
            ("draft-06", Draft::V6),
            ("draft-07", Draft::V7),
            ("2019-09", Draft::V2019),
        ];
        let base = Url::parse("json-schema:///").expect("the default base is a URL");
        let mut document = Self {
            root,
            draft: drafts
                .iter()
                .find(|(name, _)| dialect.contains(name))
                .map_or(Draft::V2020, |&(_, draft)| draft),
            resource_by_url: HashMap::from_iter([(base.clone(), 0)]),
            resources: vec![(base, root)],
            resource_by_schema: HashMap::default(),
            anchors: HashMap::default(),
            dynamic_anchor_counts: HashMap::default(),
        };
        document.index_resources(root, 0, KeyKind::Keywords, 0)?;
        Ok(document)
    }

    fn index_resources(
        &mut self,
        value: &'a Value,
        resource: usize,
        key_kind: KeyKind,
        depth: usize,
    ) -> Result<(), CompileError> {
        if depth > MAX_NESTING {
            let suggestion = "move inner parts into $defs";
            return Err(CompileErrorKind::TooLarge {
                subject: "the nesting of the schema",
                limit: MAX_NESTING,
                suggestion,
            }
            .into());
        }
        match value {
            Value::Array(items) => {
                items.iter().try_for_each(|item| self.index_resources(item, resource, key_kind, depth + 1))
            }
            Value::Object(members) => {
                let resource = if key_kind == KeyKind::Keywords {
                    self.register_subschema(value, resource)
                } else {
                    resource
                };
                members.iter().try_for_each(|(key, member)| {
                    self.index_resources(member, resource, key_kind.get_child_kind(key), depth + 1)
                })
            }
            _ => Ok(()),
        }
    }

    /// Records the identifier and anchors of a subschema, and returns the resource that contains it.
    fn register_subschema(&mut self, schema: &'a Value, mut resource: usize) -> usize {
        let id_keyword = if self.draft == Draft::V4 { "id" } else { "$id" };
        let mut anchors = Vec::new();
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let Some(text) = value.as_str() else { continue };
            if keyword == id_keyword && (self.draft > Draft::V7 || schema.get("$ref").is_none()) {
                let (address, anchor) = text.split_once('#').unwrap_or((text, ""));
                anchors.extend(Some(anchor).filter(|anchor| !anchor.is_empty()));
                if let Some(url) =
                    self.resolve_url(resource, address).filter(|url| *url != self.resources[resource].0)
                {
                    resource = self.resources.len();
                    self.resource_by_url.entry(url.clone()).or_insert(resource);
                    self.resources.push((url, schema));
                    self.resource_by_schema.insert(schema, resource);
                }
            } else if keyword == "$anchor" || keyword == "$dynamicAnchor" {
                anchors.push(text);
                *self.dynamic_anchor_counts.entry(text).or_default() +=
                    usize::from(keyword == "$dynamicAnchor");
            }
        }
        self.anchors.extend(anchors.into_iter().map(|anchor| ((resource, anchor), schema)));
        resource
    }

    fn resolve_url(&self, base: usize, relative: &str) -> Option<Url> {
        (!relative.is_empty()).then(|| self.resources[base].0.join(relative).ok()).flatten()
    }

    pub fn get_root_location(&self) -> SchemaLocation<'a> {
        self.locate_child(SchemaLocation { schema: self.root, resource: 0 }, self.root)
    }

    /// The location of `schema`, which is a direct subschema of `parent`.
    pub fn locate_child(&self, parent: SchemaLocation<'a>, schema: &'a Value) -> SchemaLocation<'a> {
        SchemaLocation {
            schema,
            resource: self
                .resource_by_schema
                .get(&std::ptr::from_ref(schema))
                .copied()
                .unwrap_or(parent.resource),
        }
    }

    pub fn resolve_reference(
        &self,
        from: SchemaLocation<'a>,
        reference: &str,
    ) -> Result<SchemaLocation<'a>, CompileErrorKind> {
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let resource = match address {
            "" => Some(from.resource),
            _ => self
                .resolve_url(from.resource, address)
                .and_then(|url| self.resource_by_url.get(&url).copied()),
        };
        let target = resource.and_then(|resource| self.find_fragment(resource, &fragment));
        // Many generators give every subschema an id, but still write pointers relative to the document root.
        let target = target.or_else(|| {
            self.find_fragment(self.get_root_location().resource, &fragment).filter(|_| address.is_empty())
        });
        target.ok_or_else(|| CompileErrorKind::UnresolvedReference(quote_excerpt(reference)))
    }

    fn find_fragment(&self, resource: usize, fragment: &str) -> Option<SchemaLocation<'a>> {
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return Some(SchemaLocation { schema: self.anchors.get(&(resource, fragment))?, resource });
        }
        let resource_root = SchemaLocation { schema: self.resources[resource].1, resource };
        fragment.split('/').skip(1).try_fold(resource_root, |location, segment| {
            let child = match location.schema {
                Value::Array(items) => items.get(segment.parse::<usize>().ok()?),
                other if segment.contains('~') => other.get(segment.replace("~1", "/").replace("~0", "~")),
                other => other.get(segment),
            };
            Some(self.locate_child(location, child?))
        })
    }

    /// Whether the target of a `$dynamicRef` depends on the dynamic scope.
    pub fn is_dynamic(&self, reference: &str) -> bool {
        reference
            .split_once('#')
            .and_then(|(_, anchor)| self.dynamic_anchor_counts.get(anchor))
            .is_some_and(|&count| count > 1)
    }

    /// An error with the JSON pointer of `source`, a value in this document.
    pub fn locate_error(&self, source: &Value, kind: CompileErrorKind) -> CompileError {
        CompileError { pointer: find_pointer(self.root, source), kind }
    }
}

fn find_pointer(from: &Value, target: &Value) -> Option<String> {
    match from {
        _ if std::ptr::eq(from, target) => Some(String::new()),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("/{index}{}", find_pointer(item, target)?))),
        Value::Object(members) => members.iter().find_map(|(key, member)| {
            let rest = find_pointer(member, target)?;
            Some(format!("/{}{rest}", key.replace('~', "~0").replace('/', "~1")))
        }),
        _ => None,
    }
}

/// What the keys of an object in the document are.
#[derive(Clone, Copy, PartialEq)]
enum KeyKind {
    Keywords,
    NamedSchemas,
    Data,
}

impl KeyKind {
    fn get_child_kind(self, key: &str) -> Self {
        match (self, key) {
            (Self::Data, _) | (Self::Keywords, "const" | "enum" | "default" | "examples") => Self::Data,
            (
                Self::Keywords,
                "properties" | "patternProperties" | "$defs" | "definitions" | "dependencies"
                | "dependentSchemas",
            ) => Self::NamedSchemas,
            _ => Self::Keywords,
        }
    }
}
