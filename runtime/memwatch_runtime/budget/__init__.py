"""A worker's ceiling, and how it is divided. `memwatch serve` measures the parts; `plan` estimates them."""
