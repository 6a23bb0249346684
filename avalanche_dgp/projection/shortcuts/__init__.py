"""Ways to keep a step's rules at less cost. Each turns the rules into cheaper, equivalent ones."""

from avalanche_dgp.integration.plugin import Strategy
from avalanche_dgp.projection.rules import Rules
from avalanche_dgp.projection.shortcuts.gradient_only import gradient_only
from avalanche_dgp.projection.shortcuts.no_gradient import no_gradient_where_held
from avalanche_dgp.projection.shortcuts.thin_gradient import thin_gradients
from avalanche_dgp.projection.shortcuts.unobserved import is_unobserved


def with_shortcuts(rules: Rules, strategy: Strategy) -> Rules:
    rules = gradient_only(rules, strategy)
    if is_unobserved(strategy):
        rules = no_gradient_where_held(thin_gradients(rules, strategy))
    return rules
