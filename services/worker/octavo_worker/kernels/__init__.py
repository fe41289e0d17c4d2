"""The operations that models are made of: one interface, and an implementation for each kind of device."""
