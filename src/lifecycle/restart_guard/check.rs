//! Checks a parsed condition's names, types and cost, none of which the CEL interpreter does.
//!
//! No accepted operation makes a value larger than its inputs, so counting steps bounds both time and memory.

use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, IdedExpr, LiteralValue};

use super::failure::MAX_FAILURES;
use crate::session::settings::{excerpt, suggest};

const MAX_STEPS: u64 = 20_000;
const MAX_LIST_ITEMS: usize = 64;
/// The cost, in steps, of scanning one string.
const TEXT_STEPS: u64 = 10;
/// The name of the accumulator in CEL's macros. A user cannot write it.
const GATHERED: &str = "@result";

const FIELDS: [(&str, Item); 7] = [
    ("container", Item::Text),
    ("reason", Item::Text),
    ("message", Item::Text),
    ("exitCode", Item::Number),
    ("signal", Item::Number),
    ("restartCount", Item::Number),
    ("age", Item::Duration),
];
const FUNCTIONS: [&str; 19] = [
    "size",
    "contains",
    "startsWith",
    "endsWith",
    "matches",
    "lowerAscii",
    "upperAscii",
    "duration",
    "getHours",
    "getMinutes",
    "getSeconds",
    "int",
    "string",
    "has",
    "all",
    "exists",
    "exists_one",
    "filter",
    "map",
];

#[derive(Clone, Copy, PartialEq)]
enum Item {
    Bool,
    Number,
    Text,
    Duration,
    Failure,
}

#[derive(Clone, Copy, PartialEq)]
enum Type {
    One(Item),
    /// A list's item type and greatest length. An empty list has no item type.
    List(Option<Item>, u64),
}

/// What a valid condition uses.
#[derive(Default)]
pub struct Checked<'a> {
    pub reads_failures: bool,
    /// The regular expressions and durations, which the caller must evaluate to learn whether they are well formed.
    pub patterns: Vec<&'a str>,
    pub durations: Vec<&'a str>,
}

/// The error gives the cause and the fix.
pub fn check(condition: &IdedExpr) -> Result<Checked<'_>, String> {
    let scope = FIELDS.iter().filter(|(name, _)| *name != "age").map(|(name, item)| (*name, Type::One(*item)));
    let scope = scope.chain([("failures", Type::List(Some(Item::Failure), MAX_FAILURES as u64))]).collect();
    let mut checker = Checker { scope, steps: 0, times: 1, found: Checked::default() };
    match checker.type_of(condition)? {
        Type::One(Item::Bool) => Ok(checker.found),
        other => Err(format!("gives {}, not true or false; compare it, as in exitCode == 137", other.name())),
    }
}

struct Checker<'a> {
    scope: Vec<(&'a str, Type)>,
    steps: u64,
    /// How often the loops around the present expression may run it.
    times: u64,
    found: Checked<'a>,
}

impl<'a> Checker<'a> {
    fn charge(&mut self, steps: u64) -> Result<(), String> {
        self.steps = self.steps.saturating_add(steps.saturating_mul(self.times));
        if self.steps > MAX_STEPS {
            return Err(format!(
                "may take more than the limit of {MAX_STEPS} steps; use fewer nested loops, or shorter patterns"
            ));
        }
        Ok(())
    }

    fn type_of(&mut self, expression: &'a IdedExpr) -> Result<Type, String> {
        self.charge(1)?;
        match &expression.expr {
            Expr::Literal(LiteralValue::Boolean(_)) => Ok(Type::One(Item::Bool)),
            Expr::Literal(LiteralValue::String(_)) => Ok(Type::One(Item::Text)),
            Expr::Literal(LiteralValue::Int(_) | LiteralValue::UInt(_) | LiteralValue::Double(_)) => {
                Ok(Type::One(Item::Number))
            }
            Expr::Ident(name) => {
                self.found.reads_failures |= name == "failures";
                look_up("variable", name, self.scope.iter().rev().copied())
            }
            Expr::Select(select) => match self.type_of(&select.operand)? {
                Type::One(Item::Failure) => {
                    let item = look_up("field", &select.field, FIELDS.into_iter())?;
                    Ok(Type::One(if select.test { Item::Bool } else { item }))
                }
                other => Err(format!(
                    "reads the field {} of {}; only a failure has fields",
                    excerpt(&select.field),
                    other.name()
                )),
            },
            Expr::List(list) if list.elements.len() > MAX_LIST_ITEMS => {
                Err(format!("has a list longer than the limit of {MAX_LIST_ITEMS}; shorten it"))
            }
            Expr::List(list) => list.elements.iter().try_fold(Type::List(None, 0), |so_far, element| {
                let Type::One(item) = self.type_of(element)? else {
                    return Err("has a list in a list; flatten it".into());
                };
                let longer = Type::List(Some(item), list.elements.len() as u64);
                so_far.join(longer).ok_or_else(|| "has a list of mixed types; give its items one type".into())
            }),
            Expr::Call(call) => self.call(call),
            Expr::Comprehension(comprehension) => self.each(comprehension),
            Expr::Literal(LiteralValue::Null) => {
                Err("has null, which nothing here is; with no exit code, exitCode is -1".into())
            }
            _ => Err("has a map, bytes or a message; use numbers, strings, durations and lists".into()),
        }
    }

    fn each(&mut self, macro_: &'a ComprehensionExpr) -> Result<Type, String> {
        let Type::List(Some(item), length) = self.type_of(&macro_.iter_range)? else {
            return Err("loops over what has no items; loop over failures or a list".into());
        };
        let (start, outside) = (self.type_of(&macro_.accu_init)?, self.times);
        self.scope.extend([(macro_.accu_var.as_str(), start), (macro_.iter_var.as_str(), Type::One(item))]);
        self.times = outside.saturating_mul(length);
        self.type_of(&macro_.loop_cond)?;
        let result = match self.type_of(&macro_.loop_step)? {
            // Each iteration may copy the list that has been built so far.
            Type::List(item, _) => self.charge(length).map(|()| Type::List(item, length)),
            Type::One(_) => Ok(Type::One(Item::Bool)),
        };
        self.scope.truncate(self.scope.len() - 2);
        self.times = outside;
        result
    }

    fn call(&mut self, call: &'a CallExpr) -> Result<Type, String> {
        use Item::{Bool, Duration, Number, Text};
        use Type::{List, One};

        let operands: Vec<&IdedExpr> = call.target.as_deref().into_iter().chain(&call.args).collect();
        let types = operands.iter().map(|operand| self.type_of(operand)).collect::<Result<Vec<_>, _>>()?;
        let (name, is_method) = (call.func_name.as_str(), call.target.is_some());
        let literal = || match operands.last().map(|operand| &operand.expr) {
            Some(Expr::Literal(LiteralValue::String(text))) => Ok(text.inner()),
            _ => Err(format!("gives {name} a computed string; write it out in quotes")),
        };
        let gathers = matches!(operands.first().map(|first| &first.expr), Some(Expr::Ident(name)) if name == GATHERED);
        let result = match (name, types.as_slice()) {
            ("_&&_" | "_||_", [One(Bool), One(Bool)]) | ("!_" | "@not_strictly_false", [One(Bool)]) => Some(One(Bool)),
            ("_?_:_", [One(Bool), a, b]) => a.join(*b),
            ("_==_" | "_!=_", [a, b]) => {
                self.charge(a.length())?;
                a.join(*b).map(|_| One(Bool))
            }
            ("_<_" | "_<=_" | "_>_" | "_>=_", [a @ One(Number | Text | Duration), b]) if a == b => Some(One(Bool)),
            ("_+_" | "_-_", [a @ One(Number | Duration), b]) if a == b => Some(*a),
            ("_*_" | "_/_" | "_%_", [One(Number), One(Number)]) | ("-_", [One(Number)]) => Some(One(Number)),
            ("_+_", [List(..), more @ List(..)]) if gathers => Some(*more),
            ("@in", [One(item), list @ List(of, _)]) if of.is_none_or(|of| of == *item) => {
                self.charge(list.length())?;
                Some(One(Bool))
            }
            ("_[_]", [List(Some(item), _), One(Number)]) => Some(One(*item)),
            ("size", [List(..) | One(Text)]) => Some(One(Number)),
            ("contains" | "startsWith" | "endsWith", [One(Text), One(Text)]) if is_method => {
                self.charge(TEXT_STEPS)?;
                Some(One(Bool))
            }
            ("lowerAscii" | "upperAscii", [One(Text)]) if is_method => {
                self.charge(TEXT_STEPS)?;
                Some(One(Text))
            }
            ("matches", [One(Text), One(Text)]) => {
                let size = pattern_size(literal()?).ok_or("has a pattern with the flag x; write it without")?;
                // The interpreter compiles the pattern at every call.
                self.charge(size.saturating_add(TEXT_STEPS).saturating_mul(4))?;
                self.found.patterns.push(literal()?);
                Some(One(Bool))
            }
            ("duration", [One(Text)]) if !is_method => {
                self.found.durations.push(literal()?);
                Some(One(Duration))
            }
            ("getHours" | "getMinutes" | "getSeconds", [One(Duration)]) if is_method => Some(One(Number)),
            ("int", [One(Number | Text)]) if !is_method => Some(One(Number)),
            ("string", [One(Number | Text)]) if !is_method => Some(One(Text)),
            _ => None,
        };
        result.ok_or_else(|| misuse(name, &types, gathers))
    }
}

impl Type {
    /// The type that covers both, if they are alike.
    fn join(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::List(a, m), Self::List(b, n)) if a == b || a.and(b).is_none() => Some(Self::List(a.or(b), m.max(n))),
            _ => (self == other).then_some(self),
        }
    }

    fn length(self) -> u64 {
        match self {
            Self::One(_) => 1,
            Self::List(_, length) => length,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::One(Item::Bool) => "a boolean",
            Self::One(Item::Number) => "a number",
            Self::One(Item::Text) => "a string",
            Self::One(Item::Duration) => "a duration",
            Self::One(Item::Failure) => "a failure",
            Self::List(Some(Item::Number), _) => "a list of numbers",
            Self::List(Some(Item::Text), _) => "a list of strings",
            Self::List(..) => "a list",
        }
    }
}

fn look_up<'a, T>(what: &str, name: &str, known: impl Iterator<Item = (&'a str, T)> + Clone) -> Result<T, String> {
    known.clone().find(|(known, _)| *known == name).map(|(_, found)| found).ok_or_else(|| {
        let names: Vec<_> = known.map(|(name, _)| name).filter(|name| *name != GATHERED).collect();
        format!("has the unknown {what} {}; {}", excerpt(name), suggest(name, &names))
    })
}

fn misuse(name: &str, types: &[Type], in_macro: bool) -> String {
    let is_operator = !name.contains(|c: char| c.is_ascii_alphabetic()) || name.starts_with('@');
    if in_macro {
        return "has a loop whose test is not true or false; write one such as failures.exists(f, f.signal == 9)"
            .into();
    }
    if !is_operator && !FUNCTIONS.contains(&name) {
        return format!("calls the unknown function {}; {}", excerpt(name), suggest(name, &FUNCTIONS));
    }
    let name = if is_operator { name.replace(['_', '@'], "") } else { name.into() };
    let types = Vec::from_iter(types.iter().map(|it| it.name())).join(" and ");
    format!(
        "cannot apply {name} to {}; write as in exitCode == 137, message.contains('x') or f.age < duration('10m')",
        if types.is_empty() { "nothing" } else { &types }
    )
}

/// About how large a regular expression is once its counted repetitions are written out. `None` with the flag `x`.
fn pattern_size(pattern: &str) -> Option<u64> {
    /// A Unicode class such as `\w` compiles to hundreds of states.
    const CLASS: u64 = 50;
    let (mut outer, mut size, mut last) = (Vec::<u64>::new(), 0u64, 0u64);
    let (mut chars, mut brackets) = (pattern.chars(), 0u32);
    while let Some(c) = chars.next() {
        let rest = chars.as_str();
        // The flag `x` allows comments, which RE2 does not have, and which could hide what a count applies to.
        let flags = rest.strip_prefix('?').filter(|_| c == '(').unwrap_or_default();
        if flags.chars().take_while(|flag| "imsRUux-".contains(*flag)).any(|flag| flag == 'x') {
            return None;
        }
        // A bracket that comes first in a class does not close it.
        if let Some(after) = rest.strip_prefix("^]").or(rest.strip_prefix(']')).filter(|_| c == '[') {
            chars = after.chars();
        }
        let added = match c {
            '\\' if chars.next().is_some_and(|escaped| escaped.is_ascii_alphabetic()) => CLASS,
            '(' if brackets == 0 => {
                outer.push(std::mem::take(&mut size));
                1
            }
            ')' if brackets == 0 => std::mem::replace(&mut size, outer.pop().unwrap_or(0)),
            '{' if brackets == 0 => {
                let bounds: String = chars.by_ref().take_while(|c| *c != '}').collect();
                let count = bounds.split(',').filter_map(|bound| bound.trim().parse::<u64>().ok()).max().unwrap_or(1);
                size = size.saturating_sub(last);
                last.saturating_mul(count.max(1))
            }
            c if c.is_ascii() => 1,
            _ => CLASS,
        };
        // `last` is the size of what a following count would repeat: a whole class, or an item with its quantifier.
        last = if brackets > 0 || "*+? ".contains(c) { last.saturating_add(added) } else { added };
        size = size.saturating_add(added);
        brackets = match c {
            '[' => brackets + 1,
            ']' => brackets.saturating_sub(1),
            _ => brackets,
        };
    }
    Some(outer.into_iter().fold(size, u64::saturating_add))
}
