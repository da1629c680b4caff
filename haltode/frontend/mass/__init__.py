"""M y′ = f(t, y), for engines that know only x′ = f(t, x, z) with 0 = g(t, x, z)."""
