//! Parses ECMA-262 regular expressions, matched by code point.
//!
//! Python and Rust syntax that is unambiguous (`(?P<name>`, `\A`, `\Z`, `(?i)`) is supported. Syntax whose
//! meaning differs between dialects is rejected.

use regex_syntax::hir::{Class, ClassUnicode, HirKind, Look};

use super::Expr;
use crate::budget::Budget;
use crate::error::{CompileErrorKind, quote_excerpt};
use crate::scanner::Scanner;

pub const WORD: &[(char, char)] = &[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')];
const LINE_TERMINATORS: &[(char, char)] = &[('\n', '\n'), ('\r', '\r'), ('\u{2028}', '\u{2029}')];
const SPACE: &[(char, char)] = &[
    ('\t', '\r'),
    (' ', ' '),
    ('\u{a0}', '\u{a0}'),
    ('\u{1680}', '\u{1680}'),
    ('\u{2000}', '\u{200a}'),
    ('\u{2028}', '\u{2029}'),
    ('\u{202f}', '\u{202f}'),
    ('\u{205f}', '\u{205f}'),
    ('\u{3000}', '\u{3000}'),
    ('\u{feff}', '\u{feff}'),
];

pub fn parse_pattern(pattern: &str, budget: &Budget) -> Result<Expr, CompileErrorKind> {
    let mut parser = Parser { scanner: Scanner::new(pattern), flags: Flags::default(), budget };
    let expr = parser.parse_alternation(0)?;
    match parser.scanner.peek_char() {
        None => Ok(expr),
        Some(_) => Err(parser.scanner.make_error("this ) closes no group")),
    }
}

#[derive(Clone, Copy, Default)]
struct Flags {
    ignore_case: bool,
    dot_matches_all: bool,
}

enum ClassItem {
    CodePoint(u32),
    Class(ClassUnicode),
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    flags: Flags,
    budget: &'a Budget,
}

impl Parser<'_> {
    fn parse_alternation(&mut self, depth: usize) -> Result<Expr, CompileErrorKind> {
        let mut branches = vec![self.parse_sequence(depth)?];
        while self.scanner.eat_prefix("|") {
            branches.push(self.parse_sequence(depth)?);
        }
        Ok(Expr::Choice(branches))
    }

    fn parse_sequence(&mut self, depth: usize) -> Result<Expr, CompileErrorKind> {
        let mut parts = Vec::new();
        while !matches!(self.scanner.peek_char(), None | Some('|' | ')')) {
            if self.scanner.parse_quantifier(&[])?.is_some() {
                return Err(self.scanner.make_error("there is nothing to repeat"));
            }
            self.budget.consume_steps(16)?;
            let mut part = self.parse_atom(depth)?;
            if let Some((min, max)) = self.scanner.parse_quantifier(&[])? {
                // A lazy repeat matches the same strings.
                self.scanner.eat_prefix("?");
                part = part.into_repetition(min, max);
            }
            parts.push(part);
        }
        Ok(Expr::Sequence(parts))
    }

    fn parse_atom(&mut self, depth: usize) -> Result<Expr, CompileErrorKind> {
        for (syntax, look) in [
            ("^", Look::Start),
            ("$", Look::End),
            ("\\A", Look::Start),
            ("\\Z", Look::End),
            ("\\z", Look::End),
            ("\\b", Look::WordAscii),
            ("\\B", Look::WordAsciiNegate),
        ] {
            if self.scanner.eat_prefix(syntax) {
                return Ok(Expr::Assert(look));
            }
        }
        if self.scanner.eat_prefix("(") {
            return self.parse_group(depth + 1);
        }
        Ok(Expr::Chars(if self.scanner.eat_prefix("[") {
            self.parse_bracketed_class()?
        } else if self.scanner.eat_prefix(".") {
            negate_class(Expr::make_class(if self.flags.dot_matches_all { &[] } else { LINE_TERMINATORS }))
        } else {
            let item = self.parse_class_item()?;
            self.to_class(item)?
        }))
    }

    fn parse_group(&mut self, depth: usize) -> Result<Expr, CompileErrorKind> {
        Expr::check_nesting(depth)?;
        let outer_flags = self.flags;
        let mut lookahead = None;
        if self.scanner.eat_prefix("?=") {
            lookahead = Some(false);
        } else if self.scanner.eat_prefix("?!") {
            lookahead = Some(true);
        } else if self.scanner.eat_prefix("?<=") || self.scanner.eat_prefix("?<!") {
            let suggestion = "rewrite the pattern with a lookahead, or match the preceding text explicitly";
            return Err(CompileErrorKind::Unsupported { subject: "a lookbehind".into(), suggestion });
        } else if self.scanner.eat_prefix("?<") || self.scanner.eat_prefix("?P<") {
            self.scanner.take_while(|c| c.is_alphanumeric() || c == '_');
            self.scanner.expect_prefix(">", "the group's name is not closed")?;
        } else if self.scanner.eat_prefix("?") {
            let flags = self.scanner.take_while(|c| matches!(c, 'i' | 's'));
            self.flags.ignore_case |= flags.contains('i');
            self.flags.dot_matches_all |= flags.contains('s');
            if !flags.is_empty() && self.scanner.eat_prefix(")") {
                return Ok(Expr::Sequence(Vec::new()));
            }
            self.scanner.expect_prefix(":", "this kind of group, or this flag, is not supported")?;
        }
        let body = self.parse_alternation(depth)?;
        self.scanner.expect_prefix(")", "a group is not closed")?;
        self.flags = outer_flags;
        Ok(match lookahead {
            Some(negated) => Expr::Lookahead { body: Box::new(body), negated },
            None => body,
        })
    }

    fn parse_bracketed_class(&mut self) -> Result<ClassUnicode, CompileErrorKind> {
        let is_negated = self.scanner.eat_prefix("^");
        let mut ranges = Vec::new();
        while !self.scanner.eat_prefix("]") {
            let mut probe = self.scanner;
            if probe.eat_prefix("[:")
                && !probe.take_while(|c| c.is_ascii_lowercase()).is_empty()
                && probe.eat_prefix(":]")
            {
                return Err(self
                    .scanner
                    .make_error("ECMA-262 has no POSIX classes; write a range such as a-z"));
            }
            let first = self.parse_class_item()?;
            let class = match first {
                ClassItem::CodePoint(first)
                    if !self.scanner.rest.starts_with("-]") && self.scanner.eat_prefix("-") =>
                {
                    match self.parse_class_item()? {
                        ClassItem::CodePoint(last) => self.make_range_class(first, last)?,
                        ClassItem::Class(mut class) => {
                            class.union(&Expr::make_class(&[('-', '-')]));
                            class.union(&self.make_range_class(first, first)?);
                            class
                        }
                    }
                }
                item => self.to_class(item)?,
            };
            ranges.extend_from_slice(class.ranges());
        }
        let class = ClassUnicode::new(ranges);
        Ok(if is_negated { negate_class(class) } else { class })
    }

    fn to_class(&self, item: ClassItem) -> Result<ClassUnicode, CompileErrorKind> {
        match item {
            ClassItem::CodePoint(code) => self.make_range_class(code, code),
            ClassItem::Class(class) => Ok(class),
        }
    }

    fn make_range_class(&self, first: u32, last: u32) -> Result<ClassUnicode, CompileErrorKind> {
        let mut class = Expr::make_class(self.scanner.make_char_range(first, last)?.as_slice());
        if self.flags.ignore_case {
            self.budget.consume_steps((last - first) as usize / 2)?;
            class.case_fold_simple();
        }
        Ok(class)
    }

    fn parse_class_item(&mut self) -> Result<ClassItem, CompileErrorKind> {
        let c = self.scanner.take_char("a character class is not closed")?;
        if c != '\\' {
            return Ok(ClassItem::CodePoint(c.into()));
        }
        let letter = self.scanner.take_char("the pattern ends in a backslash")?;
        let class = match letter {
            'd' | 'D' => Expr::make_class(&[('0', '9')]),
            'w' | 'W' => Expr::make_class(WORD),
            's' | 'S' => Expr::make_class(SPACE),
            'p' | 'P' => self.budget.consume_steps(4096).and_then(|()| self.parse_unicode_property())?,
            _ => return self.parse_escaped_code_point(letter).map(ClassItem::CodePoint),
        };
        Ok(ClassItem::Class(if letter.is_ascii_uppercase() { negate_class(class) } else { class }))
    }

    fn parse_escaped_code_point(&mut self, letter: char) -> Result<u32, CompileErrorKind> {
        Ok(match letter {
            'b' => 8,
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            '0' if !self.scanner.rest.starts_with(|c: char| c.is_ascii_digit()) => 0,
            'x' => self.scanner.parse_hex(2)?,
            'u' => self.scanner.parse_unicode_escape()?,
            'c' if self.scanner.rest.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                u32::from(self.scanner.take_char("expected a letter")?) % 32
            }
            '1'..='9' | 'k' => {
                let suggestion = "list the alternatives that it can match";
                return Err(CompileErrorKind::Unsupported { subject: "a back-reference".into(), suggestion });
            }
            _ if letter.is_ascii_alphanumeric() => {
                return Err(self.scanner.make_error("this escape is not known"));
            }
            _ => letter.into(),
        })
    }

    fn parse_unicode_property(&mut self) -> Result<ClassUnicode, CompileErrorKind> {
        self.scanner.expect_prefix("{", "expected a property in braces")?;
        let name = self.scanner.take_while(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '='));
        self.scanner.expect_prefix("}", "the property's name is not closed")?;
        match regex_syntax::parse(&format!("\\p{{{name}}}")).map(|hir| hir.into_kind()) {
            Ok(HirKind::Class(Class::Unicode(class))) => Ok(class),
            Ok(HirKind::Literal(literal)) => Ok(Expr::make_class(&Vec::from_iter(
                String::from_utf8_lossy(&literal.0).chars().map(|c| (c, c)),
            ))),
            _ => Err(CompileErrorKind::Malformed {
                expected: "a Unicode property",
                found: quote_excerpt(name),
            }),
        }
    }
}

fn negate_class(mut class: ClassUnicode) -> ClassUnicode {
    class.negate();
    class
}
