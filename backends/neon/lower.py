"""The way into the compiler's floors, with every rule registered."""

from armlet.backends.neon import rules as rules
from armlet.backends.neon.lowering.graph import lower as lower
from armlet.backends.neon.lowering.linking import link as link
from armlet.backends.neon.lowering.table import reason_to_decline as reason_to_decline
