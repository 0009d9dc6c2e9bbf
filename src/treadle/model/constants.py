"""Defaults, limits and names that Python and PostgreSQL's SQL interface must agree on.

They are here, below `stores/`, so that the SQL can be filled in from them.
"""

DEFAULT_QUEUE = "default"
DEFAULT_ATTEMPTS = 10

LARGEST_META = 16_384  # characters, in all its keys and values
MAX_DEPTH = 100  # levels of nesting in arguments and results

INBOX_VALUES = 1000  # that were sent to one job, and that no wait has taken
INBOX_BYTES = 16 * 2**20  # of those values together

ERRORS_KEPT = 10  # a job remembers its latest errors
LONGEST_ERROR_MESSAGE = 2000  # characters
WORKER_LOST = "WorkerLost"  # the error type of an attempt whose process died or whose lease ran out
COST_ERROR = "CostRefused"  # the error type of a job whose cost could never fit

DIGEST_LENGTH = 32  # hex digits in a hashed dedupe key or limit key
LONGEST_READABLE_KEY = 60  # characters; a longer limit key is hashed
LONGEST_READABLE_OWNER = 100  # characters; in a rule's name, a longer owner is hashed
LONGEST_READABLE_PER = 32  # and so is a longer `per`

TASKS = "tasks"  # the record scope of task manifests, by task name
QUEUES = "queues"  # the record scope of queue rules, by queue name
NEED_PREFIX = "need:"  # starts the name of a job's record of a dependency that it still waits for
DEPENDANT_PREFIX = "dependant:"  # starts the name of a job's record of a dependant
FETCHER_PREFIX = "fetch-"  # starts the id of a lease owner that is a fetcher, whose lease nothing renews
UNSTORED = "unstored "  # begins the text that a job has in place of a result that could not be stored
LARGEST_PAYLOAD = 64 * 2**20  # every store moves a value of this size within a call's deadline
LARGEST_COST = 2**31 - 1  # the largest `max` that a limit can have

# How keys read the values that are declared as datetime or Decimal. Python and PostgreSQL read these patterns alike.
DATETIME_PATTERN = (
    "([0-9]{4})-([0-9]{2})-([0-9]{2})(?:[Tt _]([01][0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9])(?:[.,]([0-9]+))?)?"
    "(?:([Zz]|([+-])([0-9]{2})(?::?([0-9]{2})(?::([0-9]{2}))?)?)(?:[\\[][^\\]]*[\\]])?)?)?"
)
DECIMAL_PATTERN = " *(?:[+]|(-))?([0-9]*)(?:[.]([0-9]*))?(?:[Ee]([+-]?[0-9]{1,9}))? *"
LARGEST_UNIX_SECONDS = 20_000_000_000  # pydantic reads a larger Unix time as milliseconds
LONGEST_PLAIN_DECIMAL = 100  # the largest exponent that a key writes out in full
