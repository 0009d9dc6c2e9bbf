"""The limits that the tenants' workload declares, and that the checker holds it to."""

# For each release, how many "convert" jobs may run at once for each value of a parameter, in the order declared.
RELEASES = {
    "first": {"tenant": 3},
    "stricter": {"region": 2, "tenant": 1},
    "reordered": {"tenant": 2, "region": 4},
}
NARROW = 1  # jobs at once for each region, in the queue "narrow"
TOKENS, TOKEN_PERIOD = 40, 0.1  # for each tenant's "metered" jobs
SHARED_SLOTS = 2  # of the fair queue, "shared"
