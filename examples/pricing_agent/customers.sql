-- Synthetic customers. Amounts are text because SQLite's REAL is binary floating point.
CREATE TABLE customers (
    user_id           TEXT PRIMARY KEY,
    churn_probability TEXT NOT NULL,
    lifetime_value    TEXT NOT NULL,
    cart_value        TEXT NOT NULL,
    margin            TEXT NOT NULL
) STRICT;

INSERT INTO customers VALUES
    ('user_101', '0.10', '3200.00', '120.00', '0.35'), -- loyal
    ('user_102', '0.85', '1500.00', '200.00', '0.20'), -- about to leave
    ('user_103', '0.50',  '640.00',  '75.50', '0.30'), -- undecided
    ('user_104', '0.90',  '280.00', '950.00', '0.04'), -- about to leave, on a thin margin
    ('user_105', '0.75',  '410.00',   '0.00', '0.25'); -- nothing in the cart
