"""Other libraries' signatures. Only the `test_against_*` files need those libraries."""
