"""Models that the first release pickled whole name their state-dict hook here."""

from offramp._gate.state_dict import expose_state_dict

__all__ = ["expose_state_dict"]
