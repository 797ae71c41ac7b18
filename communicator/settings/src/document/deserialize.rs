//! Fills Rust types from a [`Node`]. Numbers and switches may be in quotes.

use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};

use super::{Mistake, Node, Value};

impl de::Error for Mistake {
    fn custom<T: Display>(cause: T) -> Self {
        Self::anywhere(cause)
    }

    fn missing_field(field: &'static str) -> Self {
        Self::anywhere(format_args!("the key {field:?} is missing"))
    }
}

impl<'de> IntoDeserializer<'de, Mistake> for &'de Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl Node {
    /// Gives this value's line to a mistake that has none.
    fn located<T>(&self, result: Result<T, Mistake>) -> Result<T, Mistake> {
        result.map_err(|mistake| Mistake::on(mistake.line.unwrap_or(self.line), mistake.cause))
    }

    fn parsed<T>(&self, what: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, Mistake> {
        let text = self.scalar().map_err(|_| self.expected(what))?;
        parse(text).ok_or_else(|| self.mistake(format_args!("{text:?} is not {what}")))
    }
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.located(match &self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(switch) => visitor.visit_bool(*switch),
            Value::Number(_) => self.deserialize_f64(visitor),
            Value::Text(text) => visitor.visit_borrowed_str(text.trim()),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Object(entries) => {
                let entries = entries.iter().map(|(key, node)| (key.as_str(), node));
                visitor.visit_map(MapDeserializer::new(entries))
            }
        })
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let switch = self.parsed("true or false", |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })?;
        self.located(visitor.visit_bool(switch))
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.deserialize_u64(visitor)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let whole = self.parsed("a whole number", |text| {
            let exact = |number: &f64| number.fract() == 0.0 && (0.0..9e15).contains(number);
            // In quotes, "1.000" may be a thousand.
            let is_number = matches!(self.value, Value::Number(_));
            let float = || text.parse().ok().filter(|n| is_number && exact(n));
            (text.parse().ok()).or_else(|| float().map(|number| number as u64))
        })?;
        self.located(visitor.visit_u64(whole))
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let number = self.parsed("a number such as 12.5", |text| text.parse().ok())?;
        self.located(visitor.visit_f64(number))
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.located(visitor.visit_borrowed_str(self.scalar()?))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.located(visitor.visit_seq(SeqDeserializer::new(self.items().iter())))
    }

    /// Refuses unknown keys. A key whose value is `null` counts as absent.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        let mut entries = Vec::new();
        for (key, node) in self.entries()? {
            let field = node.known_key(key, fields)?;
            if !matches!(node.value, Value::Null) {
                entries.push((field, node));
            }
        }
        self.located(visitor.visit_map(MapDeserializer::new(entries.into_iter())))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 f32 char str bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct map enum identifier ignored_any
    }
}
