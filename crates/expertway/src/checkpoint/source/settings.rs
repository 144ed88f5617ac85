//! Reads the keys of `config.json` one at a time, so that a key that the model does not use may hold anything.

use serde_json::{Map, Value};

use crate::base::Result;
use crate::checkpoint::error::refuse;

pub const FLAG: &str = "true or false";

/// One object of a JSON file, in which `null` counts as absent, and the file's name.
#[derive(Clone, Copy)]
pub struct Settings<'a>(pub &'a Map<String, Value>, pub &'static str);

impl<'a> Settings<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// `read` returns `None` for a bad value. The error then says that it must be `what`.
    pub fn optional<T>(self, key: &str, what: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match read(value) {
            None => refuse!("`{key}` in {} is {:.80}, but must be {what}", self.1, value.to_string()),
            found => Ok(found),
        }
    }

    pub fn required<T>(self, key: &str, what: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<T> {
        match self.optional(key, what, read)? {
            Some(value) => Ok(value),
            None => refuse!("{} has no `{key}`, which must be {what}", self.1),
        }
    }

    pub fn count(self, key: &str, min: usize, max: usize) -> Result<usize> {
        let what = if min == max { min.to_string() } else { format!("a whole number from {min} to {max}") };
        self.required(key, &what, |value| whole(value).filter(|count| (min..=max).contains(count)))
    }

    pub fn flag(self, key: &str, default: bool) -> Result<bool> {
        Ok(self.optional(key, FLAG, Value::as_bool)?.unwrap_or(default))
    }

    /// Refuses any value but `known`, in upper or lower case.
    pub fn only(self, key: &str, known: &str) -> Result<()> {
        let is_known = |value: &Value| value.as_str()?.eq_ignore_ascii_case(known).then_some(());
        self.optional(key, &format!("{known:?}: no other is supported for this model"), is_known).map(drop)
    }

    /// Which of `known` the setting is. Without a `default`, it is required.
    pub fn one_of(self, key: &str, default: Option<&'static str>, known: &[&'static str]) -> Result<&'static str> {
        let what = known.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(" or ");
        match default.filter(|_| self.get(key).is_none()) {
            Some(default) => Ok(default),
            None => self.required(key, &what, |value| known.iter().copied().find(|name| value == name)),
        }
    }

    pub fn object(self, key: &str) -> Result<Option<Self>> {
        self.optional(key, "an object", |value| Some(Self(value.as_object()?, self.1)))
    }

    /// The members of an object of objects, each with its name.
    pub fn objects(self, key: &str) -> Result<Vec<(&'a str, Self)>> {
        let member = |(name, value): (&'a String, &'a Value)| Some((name.as_str(), Self(value.as_object()?, self.1)));
        let members =
            self.optional(key, "an object of objects", |all| all.as_object()?.iter().map(member).collect())?;
        Ok(members.unwrap_or_default())
    }

    /// Refuses a setting unless it is false or empty.
    pub fn absent(self, key: &str, what_is: &str) -> Result<()> {
        let is_off = |value: &Value| (value == false || value.as_object().is_some_and(Map::is_empty)).then_some(());
        self.optional(key, &format!("absent: {what_is} not supported"), is_off).map(drop)
    }

    /// Likewise for every setting that is not among the words of `keys`.
    pub fn known(self, keys: &str) -> Result<()> {
        let mut others = self.0.keys().filter(|key| !keys.split_whitespace().any(|known| known == *key));
        others.try_for_each(|key| self.absent(key, "it is unknown, or"))
    }
}

/// Some tools write whole numbers as floats.
pub fn whole(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

pub fn positive(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32).filter(|number| number.is_finite() && *number > 0.0)
}
