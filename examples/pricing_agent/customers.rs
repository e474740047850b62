//! The customer database: SQLite in memory, populated from `customers.sql`.

use std::fmt;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension};
use rust_decimal::Decimal;

pub struct CustomerFeatures {
    pub churn_probability: Decimal,
    pub lifetime_value: Decimal,
    pub cart_value: Decimal,
    /// Gross profit as a fraction of the cart's value.
    pub margin: Decimal,
}

impl fmt::Display for CustomerFeatures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { churn_probability, lifetime_value, cart_value, margin } = self;
        write!(f, "churn probability {churn_probability}, lifetime value ${lifetime_value}, ")?;
        write!(f, "cart value ${cart_value}, margin {margin}")
    }
}

pub struct CustomerDatabase(Connection);

impl CustomerDatabase {
    pub fn open_synthetic() -> rusqlite::Result<Self> {
        let connection = Connection::open_in_memory()?;
        connection.execute_batch(include_str!("customers.sql"))?;
        Ok(Self(connection))
    }

    pub fn get_features(&self, user_id: &str) -> rusqlite::Result<Option<CustomerFeatures>> {
        self.0
            .query_row("SELECT * FROM customers WHERE user_id = ?", [user_id], |row| {
                let read_column = |name| row.get(name).map(|ExactDecimal(value)| value);
                Ok(CustomerFeatures {
                    churn_probability: read_column("churn_probability")?,
                    lifetime_value: read_column("lifetime_value")?,
                    cart_value: read_column("cart_value")?,
                    margin: read_column("margin")?,
                })
            })
            .optional()
    }
}

struct ExactDecimal(Decimal);

impl FromSql for ExactDecimal {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Decimal::from_str_exact(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}
