"""Consistent functional maps (Wang, Huang and Guibas, 2013). Equation numbers refer to that paper."""
