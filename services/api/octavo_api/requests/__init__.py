"""A request once it has been checked, and its outputs as they grow. `generation` makes them, and `fleet` feeds them."""
