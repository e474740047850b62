//! The values of `format` that are asserted, as regular languages.
//!
//! Validators disagree on the edge cases of most formats (leap seconds, quoted mailboxes, the year 0000).
//! Each format therefore has two languages: `strict`, which all of them accept and which is generated, and
//! `permissive`, which any of them might accept and which is excluded under `not` and `oneOf`.

use std::sync::{Arc, LazyLock, OnceLock};

use foldhash::HashMap;

use super::Dfa;
use crate::budget::Budget;

pub struct Format {
    pub strict: Language,
    pub permissive: Language,
    /// The maximum length of a `strict` string, if the DFA does not enforce it.
    pub max_length: Option<u32>,
}

pub struct Language {
    pattern: String,
    dfa: OnceLock<Arc<Dfa>>,
}

impl Language {
    pub fn get_dfa(&self) -> Arc<Dfa> {
        let compile_pattern =
            || super::compile_anchored(&self.pattern, &Budget::new()).expect("built-in patterns are valid");
        self.dfa.get_or_init(|| Arc::new(compile_pattern())).clone()
    }
}

pub fn find_format(name: &str) -> Option<&'static Format> {
    static FORMATS: LazyLock<HashMap<&str, Format>> = LazyLock::new(|| {
        let make_language = |pattern| Language { pattern, dfa: OnceLock::new() };
        let make_entry = |(name, strict, permissive): (&'static str, String, String)| {
            let max_length = (name.ends_with("hostname") || name.ends_with("email")).then_some(253);
            (
                name,
                Format { strict: make_language(strict), permissive: make_language(permissive), max_length },
            )
        };
        define_time_formats()
            .into_iter()
            .chain(define_address_formats())
            .chain(define_uri_formats())
            .chain(define_notation_formats())
            .map(make_entry)
            .collect()
    });
    FORMATS.get(name)
}

/// A format name, its strict pattern and its permissive pattern.
type Definition = (&'static str, String, String);

const ANY_STRING: &str = "[^]*";
const HEX: &str = "[0-9a-fA-F]";

fn make_case_insensitive(word: &str) -> String {
    word.chars().map(|letter| format!("[{letter}{}]", letter.to_ascii_uppercase())).collect()
}

fn define_time_formats() -> Vec<Definition> {
    let leap_year = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)";
    let day = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8])";
    let date = format!(r"(?!0000)(\d{{4}}-({day})|{leap_year}-02-29)");
    let hour_minute = r"([01]\d|2[0-3]):[0-5]\d";
    let time = format!(r"{hour_minute}:[0-5]\d(\.\d{{1,12}})?([Zz]|[+-]{hour_minute})");
    let (any_date, any_time) = (r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d([.,]\d+)?([Zz]|[+-]\d\d:\d\d)");
    // Six digits keep years within Python's timedelta.
    let format_units = |[a, b, c]: [char; 3]| {
        let n = r"\d{1,6}";
        format!("({n}{a}({n}{b}({n}{c})?)?|{n}{b}({n}{c})?|{n}{c})")
    };
    let (days, hours) = (format_units(['Y', 'M', 'D']), format_units(['H', 'M', 'S']));
    vec![
        ("date-time", format!("{date}[Tt]{time}"), format!("{any_date}[Tt ]{any_time}")),
        ("date", date, any_date.into()),
        ("time", time, any_time.into()),
        ("duration", format!(r"P({days}(T{hours})?|T{hours}|\d{{1,6}}W)"), r"[+-]?P[\d.,YMWDTHS+-]+".into()),
    ]
}

const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";

fn build_ipv4_pattern() -> String {
    format!(r"{OCTET}(\.{OCTET}){{3}}")
}

fn build_ipv6_pattern() -> String {
    let group = format!("{HEX}{{1,4}}");
    let last_two = format!("({group}:{group}|{})", build_ipv4_pattern());
    let mut forms = vec![format!("({group}:){{6}}{last_two}")];
    for after in 0..=7 {
        let head =
            if after == 7 { String::new() } else { format!("({group}(:{group}){{0,{}}})?", 6 - after) };
        forms.push(match after {
            0 => format!("{head}::"),
            1 => format!("{head}::{group}"),
            _ => format!("{head}::({group}:){{{}}}{last_two}", after - 2),
        });
    }
    format!("({})", forms.join("|"))
}

fn define_address_formats() -> Vec<Definition> {
    // Hyphens in the third and fourth positions indicate Punycode, which no pattern can validate.
    let label = "(?![a-zA-Z0-9-]{2}--)[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let hostname = format!(r"{label}(\.{label})*");
    let atom = r"[\w!#$%&'*+/=?^`{|}~-]+";
    // Pydantic rejects the special-use top-level domains.
    let reserved =
        ["arpa", "invalid", "local", "localhost", "onion", "test"].map(make_case_insensitive).join("|");
    let top_level = format!("(?!({reserved})(>|$))[a-zA-Z]{{2,63}}");
    let email = format!(r"(?=[^@]{{1,64}}@){atom}(\.{atom})*@({label}\.)+{top_level}");
    let (v4, v6) = (build_ipv4_pattern(), build_ipv6_pattern());
    let v4_interface = format!(r"{v4}(/(3[0-2]|[12]?\d))?");
    let v6_interface = format!(r"{v6}(/(12[0-8]|1[01]\d|[1-9]?\d))?");
    // A network's host bits are zero, which is simple to express only if the prefix ends at a group boundary.
    let v4_network =
        format!(r"0\.0\.0\.0/0|{OCTET}(\.0\.0\.0/8|\.{OCTET}(\.0\.0/16|\.{OCTET}(\.0/24|\.{OCTET}/32)))");
    let group = format!("{HEX}{{1,4}}");
    let v6_network = format!(
        "::/0|{group}(::/16|(:{group})?::/32|(:{group}){{0,2}}::/48|(:{group}){{0,3}}::/64)|{v6}/128"
    );
    let (any_email, any_ip) = ("[^]*@[^]*", r"[\da-fA-F]*[.:][^]*");
    vec![
        ("idn-hostname", hostname.clone(), "[^\0-,/:-@]+".into()),
        ("hostname", hostname, r"[\w.-]+".into()),
        ("name-email", format!(r"{email}|\w+( \w+)* <{email}>"), any_email.into()),
        ("idn-email", email.clone(), any_email.into()),
        ("email", email, any_email.into()),
        ("ipvanyaddress", format!("{v4}|{v6}"), any_ip.into()),
        ("ipvanyinterface", format!("{v4_interface}|{v6_interface}"), any_ip.into()),
        ("ipvanynetwork", format!("{v4_network}|{v6_network}"), any_ip.into()),
        ("ipv4", v4, r"\d+(\.\d+){3}".into()),
        ("ipv6", v6, r"[\da-fA-F]*:[\da-fA-F:.]+".into()),
        ("ipv4interface", v4_interface, any_ip.into()),
        ("ipv6interface", v6_interface, any_ip.into()),
        ("ipv4network", v4_network, any_ip.into()),
        ("ipv6network", v6_network, any_ip.into()),
    ]
}

/// The patterns of an absolute URI and of a reference, in which `extra` characters are unreserved too.
fn build_uri_patterns(extra: &str) -> (String, String) {
    let uri_char = |allowed: &str| format!(r"([\w.~!$&'()*+,;={extra}{allowed}-]|%{HEX}{HEX})");
    let (segment, path, query) = (uri_char(":@"), uri_char(":@/"), uri_char(":@/?"));
    let port = r"(\d{0,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])";
    let format_authority = |host: &str| {
        format!(r"//({}*@)?(\[{}\]|{host})(:{port})?(/{path}*)?", uri_char(":"), build_ipv6_pattern())
    };
    let any_authority = format!("{}|//(/{path}*)?", format_authority(&format!("{}+", uri_char(""))));
    // Browsers and Pydantic require a host for web schemes. They decode a label with the Punycode prefix, and
    // parse a host that ends in a number as an IP address.
    let web = ["http", "https", "ws", "wss", "ftp"].map(make_case_insensitive).join("|");
    let label = format!(r"(?![xX][nN]--)[\w{extra}-]+");
    let web_host = format!(r"{}|({label}\.)*(?!\d){label}\.?", build_ipv4_pattern());
    let plain_path = format!("/?({segment}{path}*)?");
    let file = make_case_insensitive("file");
    let absolute = format!(
        r"({web}):{}|{file}:(//({web_host})?(/{path}*)?|{plain_path})|(?!({web}|{file}):)[a-zA-Z][a-zA-Z0-9+.-]*:({any_authority}|{plain_path})",
        format_authority(&web_host)
    );
    let relative_path = format!("(/({segment}{path}*)?|{}+(/{path}*)?)?", uri_char("@"));
    let query_and_fragment = format!(r"(\?{query}*)?(#{query}*)?");
    (
        format!("({absolute}){query_and_fragment}"),
        format!("({absolute}|{any_authority}|{relative_path}){query_and_fragment}"),
    )
}

fn define_uri_formats() -> Vec<Definition> {
    let (uri, uri_reference) = build_uri_patterns("");
    let (iri, iri_reference) = build_uri_patterns(r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef");
    let (any_absolute, any_reference) = ("[a-zA-Z][a-zA-Z0-9+.-]*:[^\0- ]*", "[^\0- ]*");
    let variable = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?";
    let template = format!(r"([\w!#$&(-/:;=?@\[\]~]|%{HEX}{HEX}|\{{[+#./;?&]?{variable}(,{variable})*\}})*");
    vec![
        ("multi-host-uri", uri.clone(), any_absolute.into()),
        ("uri", uri, any_absolute.into()),
        ("uri-reference", uri_reference, any_reference.into()),
        ("iri", iri, any_absolute.into()),
        ("iri-reference", iri_reference, any_reference.into()),
        ("uri-template", template, ANY_STRING.into()),
    ]
}

fn define_notation_formats() -> Vec<Definition> {
    let make_uuid_format = |name, version: &str, variant: &str| {
        let strict = format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}");
        (name, strict, r"(urn:uuid:)?\{?[\da-fA-F-]{32,}\}?".to_owned())
    };
    let base64 = |name, digit: &str| {
        (name, format!("({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"), ANY_STRING.into())
    };
    let pointer = "(/([^/~]|~[01])*)*";
    let relative_pointer = format!(r"(0|[1-9]\d*)(#|{pointer})");

    // Nested groups are not regular, so two levels are generated.
    let escape = r"\\[dDwWsSnrt^$\\.*+?()\[\]{}|/]";
    let member = format!(r"{escape}|[\w .,:;/@#%=+*?!$(){{}}|]|a-[f-z]|A-[F-Z]|[01]-[1-9]");
    let atom = format!(r"[^\\^$*+?()\[\]{{}}|]|{escape}|\[\^?({member})+-?\]");
    let format_sequence =
        |atom: &str| format!(r"([$|^]|({atom})(([*+?]|\{{(\d\d?,?|[01],[1-9]\d?|\d,[1-9]\d)\}})\??)?)*");
    let nest_pattern = |inner: String| format_sequence(&format!(r"{atom}|\((\?:)?{inner}\)"));

    let mut definitions = vec![
        make_uuid_format("uuid", HEX, HEX),
        base64("base64", "[A-Za-z0-9+/]"),
        base64("base64url", r"[\w-]"),
        ("json-pointer", pointer.into(), pointer.into()),
        ("relative-json-pointer", relative_pointer, r"\d[^]*".into()),
        ("regex", nest_pattern(nest_pattern(format_sequence(&atom))), ANY_STRING.into()),
    ];
    let versioned = ["uuid1", "uuid3", "uuid4", "uuid5", "uuid6", "uuid7", "uuid8"];
    definitions.extend(versioned.map(|name| make_uuid_format(name, &name[4..], "[89abAB]")));
    definitions
}
