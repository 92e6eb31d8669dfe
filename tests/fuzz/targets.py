"""Every target. A new record joins by itself; any other decoder needs a line in an `of_` module."""

from tests.fuzz import of_chain, of_data, of_node, of_protocol, of_protocol_v2

RECORD_TARGETS = of_protocol.RECORD_TARGETS
OTHER_TARGETS = [*of_protocol.TARGETS, *of_node.TARGETS, *of_chain.TARGETS, *of_data.TARGETS]
OTHER_TARGETS += of_protocol_v2.TARGETS
TARGETS = RECORD_TARGETS + OTHER_TARGETS
