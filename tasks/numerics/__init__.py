"""Array utilities, linear algebra, JIT compilation and devices that all other task packages use."""
