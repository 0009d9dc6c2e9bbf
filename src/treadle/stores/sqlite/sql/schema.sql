-- `ns_` stands for the namespace. Each name after it is one word, so namespaces `a` and `a_b` cannot collide.
-- This is the latest format, which a new namespace starts in. A change here needs a step in migrations/.

-- Every later format must keep `treadle_format`, `oldest_release` and `seal`, which tell this release whether to write.
CREATE TABLE ns_meta (
    treadle_format INTEGER NOT NULL,
    seq INTEGER NOT NULL DEFAULT 0,  -- the last seq given out, unless a stored job has a later one
    wakeups INTEGER NOT NULL DEFAULT 0,  -- this plus the last seq is the counter that subscriptions read
    oldest_release TEXT,  -- of Treadle that may use the namespace
    seal TEXT,  -- as JSON
    seen_run_at INTEGER NOT NULL DEFAULT 0,  -- with `seen_seq`, the last due job that a look ahead has seen
    seen_seq INTEGER NOT NULL DEFAULT 0
);

-- The jobs of one task in one queue: how many are in each state, and their totals.
CREATE TABLE ns_lanes (
    id INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    task TEXT NOT NULL,
    waiting INTEGER DEFAULT 0,
    scheduled INTEGER DEFAULT 0,
    ready INTEGER DEFAULT 0,
    running INTEGER DEFAULT 0,
    retrying INTEGER DEFAULT 0,
    completed INTEGER DEFAULT 0,
    failed INTEGER DEFAULT 0,
    cancelled INTEGER DEFAULT 0,
    starts INTEGER DEFAULT 0,
    completions INTEGER DEFAULT 0,
    failures INTEGER DEFAULT 0,
    run_time INTEGER DEFAULT 0,
    wait_time INTEGER DEFAULT 0,
    head INTEGER,  -- its direct jobs from this seq on are ready, and the rest have started; NULL if none is ready
    UNIQUE (queue, task)
);
CREATE INDEX ns_tasks ON ns_lanes (task);
CREATE INDEX ns_busy ON ns_lanes (id) WHERE head IS NOT NULL;

-- Long text comes late, so that reading most other columns follows no overflow page. A migration can only append.
CREATE TABLE ns_jobs (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    lane INTEGER NOT NULL,
    state TEXT NOT NULL,
    priority INTEGER NOT NULL,
    version INTEGER DEFAULT 1,
    attempt INTEGER DEFAULT 0,
    enqueued_at INTEGER,
    run_at INTEGER,
    started_at INTEGER,
    finished_at INTEGER,
    expires_at INTEGER,
    prune_at INTEGER,
    followup_since INTEGER,  -- since when the job has needed follow-up
    holder TEXT,
    token TEXT,
    outcome TEXT,  -- the state that it took under its token
    request TEXT,
    has_followup INTEGER,  -- whether finishing calls for follow-up
    keep_completed INTEGER,
    keep_cancelled INTEGER,
    keep_failed INTEGER,
    parked_on TEXT,
    woken_from TEXT,  -- the gates that woke it, where others of its lane wait behind it; newline-separated
    permits TEXT,  -- the gates whose permits it holds, newline-separated
    dedupe TEXT,  -- the key that it took; ns_keys says whether it still holds it
    keys TEXT,
    ordered_gates TEXT,  -- as JSON
    spec TEXT,
    args TEXT,  -- NULL if they are in ns_payloads
    errors TEXT,
    progress TEXT,
    result TEXT,
    rank INTEGER NOT NULL DEFAULT 0,  -- of its fair key, as of some time since it became ready
    line TEXT,  -- the line that it is in, named by its keys less its costs
    fair_line TEXT,  -- the fair line that it is in, named by its fair gate
    direct INTEGER,  -- 1 or NULL: see candidates.py
    holder_end TEXT,  -- the last HOLDER_END characters of `holder`, which keep a worker's entries in ns_held to one page
    room BLOB  -- filler that a start gives up, so that the row's growth splits no page
);
CREATE INDEX ns_direct ON ns_jobs (lane) WHERE direct IS NOT NULL;
CREATE INDEX ns_ready ON ns_jobs (lane, priority, rank, seq)
WHERE direct IS NULL AND state = 'ready' AND parked_on IS NULL;
CREATE INDEX ns_parked ON ns_jobs (parked_on, lane, priority, rank, seq)
WHERE parked_on != '${IN_LINE}' AND parked_on != '${IN_FAIR_LINE}';
CREATE INDEX ns_lined ON ns_jobs (line, lane, priority, seq) WHERE line IS NOT NULL;
CREATE INDEX ns_fair ON ns_jobs (fair_line, lane, priority, seq) WHERE fair_line IS NOT NULL;
CREATE INDEX ns_due ON ns_jobs (run_at) WHERE state = 'scheduled' OR state = 'retrying';
CREATE INDEX ns_held ON ns_jobs (holder_end) WHERE holder IS NOT NULL;
-- Listings find the running jobs in ns_held, and the direct ones in ns_direct.
CREATE INDEX ns_listed ON ns_jobs (lane, state) WHERE direct IS NULL AND state != 'running';
CREATE INDEX ns_expiring ON ns_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX ns_followups ON ns_jobs (followup_since) WHERE followup_since IS NOT NULL;
CREATE INDEX ns_prunable ON ns_jobs (prune_at) WHERE prune_at IS NOT NULL AND followup_since IS NULL;

-- An update rewrites a whole row, so what is large and seldom changes is kept apart from the job.
CREATE TABLE ns_payloads (seq INTEGER PRIMARY KEY, needs TEXT, args TEXT);

-- Dedupe keys. `frees` is 'started' or 'finished', or else NULL, and the key is free from `until`.
CREATE TABLE ns_keys (key TEXT PRIMARY KEY, seq INTEGER NOT NULL, frees TEXT, until INTEGER) WITHOUT ROWID;
CREATE INDEX ns_spent ON ns_keys (until) WHERE until IS NOT NULL;

CREATE TABLE ns_gates (
    name TEXT PRIMARY KEY,
    held INTEGER NOT NULL,
    parked INTEGER NOT NULL,
    opens_at INTEGER,  -- when to wake its parked jobs
    idle_at INTEGER NOT NULL,  -- when its past starts stop mattering
    starts INTEGER NOT NULL,  -- of a window: the sum of the costs of all that there have been
    drawn REAL NOT NULL,  -- of a bucket: how many tokens it lacked at `drawn_at`
    drawn_at INTEGER NOT NULL,
    reservations TEXT,  -- as JSON: see costs.py
    check_at INTEGER NOT NULL DEFAULT 0  -- an earlier `idle_at`, which is indexed so that a start rewrites no index
) WITHOUT ROWID;
CREATE INDEX ns_opening ON ns_gates (opens_at) WHERE opens_at IS NOT NULL;
CREATE INDEX ns_idle ON ns_gates (check_at) WHERE held = 0 AND parked = 0;

-- The latest starts through each window. A start's `number` is the sum of its cost and all earlier ones.
CREATE TABLE ns_starts (
    gate TEXT,
    number INTEGER,
    at INTEGER NOT NULL,
    cost INTEGER NOT NULL DEFAULT 1,
    PRIMARY KEY (gate, number)
) WITHOUT ROWID;

-- The rank of each fair key, under its gate's name, and each fair rule's front, under the rule's.
CREATE TABLE ns_ranks (
    name TEXT PRIMARY KEY,
    rank INTEGER NOT NULL,
    forget_at INTEGER,  -- NULL for a front
    check_at INTEGER  -- an earlier `forget_at`, as in ns_gates
) WITHOUT ROWID;
CREATE INDEX ns_forgettable ON ns_ranks (check_at) WHERE check_at IS NOT NULL;

-- The jobs in each ordered gate. The lowest `place` is the front.
CREATE TABLE ns_ordered (
    gate TEXT,
    place INTEGER,
    seq INTEGER NOT NULL,
    PRIMARY KEY (gate, place),
    UNIQUE (seq, gate)
) WITHOUT ROWID;

-- Lease owners, which a job's `holder` names.
CREATE TABLE ns_owners (
    id TEXT PRIMARY KEY,
    number INTEGER NOT NULL,  -- of its last exchange that claimed jobs
    seen_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    about TEXT
) WITHOUT ROWID;

CREATE TABLE ns_records (scope TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (scope, name));

-- Metric buckets: each queue's totals in each second.
CREATE TABLE ns_buckets (
    second INTEGER,
    queue TEXT,
    starts INTEGER,
    completions INTEGER,
    failures INTEGER,
    run_time INTEGER,
    wait_time INTEGER,
    PRIMARY KEY (second, queue)
) WITHOUT ROWID;
