//! Parses the text of a grammar.

use indexmap::IndexMap;

use crate::automata::Expr;
use crate::error::{CompileErrorKind, quote_excerpt};
use crate::scanner::Scanner;

#[derive(Clone)]
pub enum Pattern {
    Regular(Expr),
    Rule(usize),
    Sequence(Vec<Pattern>),
    Choice(Vec<Pattern>),
    Repeat { body: Box<Pattern>, min: u32, max: Option<u32> },
}

/// Returns the rule bodies, starting with `root`.
pub fn parse_rules(source: &str) -> Result<Vec<Pattern>, CompileErrorKind> {
    let mut parser = Parser { scanner: Scanner::new(source), rules: IndexMap::from([("root", None)]) };
    skip_whitespace_and_comments(&mut parser.scanner);
    while !parser.scanner.rest.is_empty() {
        let name = parse_rule_head(&mut parser.scanner)
            .ok_or_else(|| parser.scanner.make_error("expected a rule's name and ::="))?;
        if parser.rules.get(name).is_some_and(Option::is_some) {
            return Err(parser.scanner.make_error("this rule is defined twice"));
        }
        let body = parser.parse_alternation(0)?;
        // XGrammar prints a lookahead assertion after a rule as an optimization hint. It does not change the
        // language.
        if parser.scanner.eat_prefix("(=") {
            parser.parse_group(1)?;
            skip_whitespace_and_comments(&mut parser.scanner);
        }
        parser.rules.insert(name, Some(body));
    }
    parser
        .rules
        .into_iter()
        .map(|(name, body)| body.ok_or_else(|| CompileErrorKind::UndefinedRule(quote_excerpt(name))))
        .collect()
}

fn skip_whitespace_and_comments(scanner: &mut Scanner) {
    scanner.take_while(char::is_whitespace);
    while scanner.eat_prefix("#") {
        scanner.take_while(|c| c != '\n');
        scanner.take_while(char::is_whitespace);
    }
}

fn parse_name<'a>(scanner: &mut Scanner<'a>) -> Option<&'a str> {
    let has_valid_start = scanner.rest.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    has_valid_start.then(|| scanner.take_while(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')))
}

/// Consumes `name ::=`, or nothing if it is absent.
fn parse_rule_head<'a>(scanner: &mut Scanner<'a>) -> Option<&'a str> {
    let mut lookahead = *scanner;
    let name = parse_name(&mut lookahead)?;
    skip_whitespace_and_comments(&mut lookahead);
    lookahead.eat_prefix("::=").then(|| *scanner = lookahead).map(|()| name)
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    rules: IndexMap<&'a str, Option<Pattern>>,
}

impl Parser<'_> {
    fn parse_alternation(&mut self, depth: usize) -> Result<Pattern, CompileErrorKind> {
        let mut branches = vec![self.parse_sequence(depth)?];
        while self.scanner.eat_prefix("|") {
            branches.push(self.parse_sequence(depth)?);
        }
        Ok(Pattern::Choice(branches))
    }

    fn parse_sequence(&mut self, depth: usize) -> Result<Pattern, CompileErrorKind> {
        let mut parts = Vec::new();
        skip_whitespace_and_comments(&mut self.scanner);
        while !matches!(self.scanner.peek_char(), None | Some('|' | ')'))
            && !self.scanner.rest.starts_with("(=")
            && parse_rule_head(&mut { self.scanner }).is_none()
        {
            let mut part = self.parse_atom(depth)?;
            skip_whitespace_and_comments(&mut self.scanner);
            if let Some((min, max)) = self.scanner.parse_quantifier(&[' ', '\t'])? {
                part = Pattern::Repeat { body: Box::new(part), min, max };
                skip_whitespace_and_comments(&mut self.scanner);
            }
            parts.push(part);
        }
        Ok(Pattern::Sequence(parts))
    }

    fn parse_group(&mut self, depth: usize) -> Result<Pattern, CompileErrorKind> {
        Expr::check_nesting(depth)?;
        let body = self.parse_alternation(depth)?;
        self.scanner.expect_prefix(")", "a group is not closed")?;
        Ok(body)
    }

    fn parse_atom(&mut self, depth: usize) -> Result<Pattern, CompileErrorKind> {
        if self.scanner.eat_prefix("(") {
            return self.parse_group(depth + 1);
        }
        if let Some(name) = parse_name(&mut self.scanner) {
            let entry = self.rules.entry(name);
            let index = entry.index();
            entry.or_default();
            return Ok(Pattern::Rule(index));
        }
        Ok(Pattern::Regular(if self.scanner.eat_prefix("\"") {
            let mut characters = Vec::new();
            while !self.scanner.eat_prefix("\"") {
                let code = self.parse_char("a string is not closed")?;
                characters.push(Expr::Chars(Expr::make_class(
                    self.scanner.make_char_range(code, code)?.as_slice(),
                )));
            }
            Expr::Sequence(characters)
        } else if self.scanner.eat_prefix("[") {
            self.parse_class()?
        } else if self.scanner.eat_prefix(".") {
            Expr::Chars(Expr::make_class(&[('\0', char::MAX)]))
        } else {
            return Err(self.scanner.make_error("expected a rule, a string, a character class or a group"));
        }))
    }

    fn parse_class(&mut self) -> Result<Expr, CompileErrorKind> {
        const UNCLOSED: &str = "a character class is not closed";
        let (is_negated, mut ranges) = (self.scanner.eat_prefix("^"), Vec::new());
        while !self.scanner.eat_prefix("]") {
            let first = self.parse_char(UNCLOSED)?;
            let is_range = !self.scanner.rest.starts_with("-]") && self.scanner.eat_prefix("-");
            let last = if is_range { self.parse_char(UNCLOSED)? } else { first };
            ranges.extend(self.scanner.make_char_range(first, last)?);
        }
        let mut class = Expr::make_class(&ranges);
        if is_negated {
            class.negate();
        }
        Ok(Expr::Chars(class))
    }

    fn parse_char(&mut self, unclosed_reason: &'static str) -> Result<u32, CompileErrorKind> {
        if !self.scanner.eat_prefix("\\") {
            return self.scanner.take_char(unclosed_reason).map(u32::from);
        }
        Ok(match self.scanner.take_char(unclosed_reason)? {
            'x' => self.scanner.parse_hex(2)?,
            'u' => self.scanner.parse_unicode_escape()?,
            'U' => self.scanner.parse_hex(8)?,
            '0' => 0,
            'a' => 7,
            'b' => 8,
            't' => 9,
            'n' => 10,
            'v' => 11,
            'f' => 12,
            'r' => 13,
            'e' => 27,
            letter if letter.is_ascii_alphanumeric() => {
                return Err(self.scanner.make_error("this escape is not known"));
            }
            symbol => symbol.into(),
        })
    }
}
