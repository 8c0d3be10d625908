"""How each process's budget is divided. `memwatch serve` measures the parts; `plan` estimates them."""
