BEGIN TRANSACTION;
CREATE TABLE sample_namespace_buckets (
    second INTEGER,
    queue TEXT,
    starts INTEGER,
    completions INTEGER,
    failures INTEGER,
    run_time INTEGER,
    wait_time INTEGER,
    PRIMARY KEY (second, queue)
) WITHOUT ROWID;
INSERT INTO "sample_namespace_buckets" VALUES(1800000000,'default',5,1,1,0,0);
CREATE TABLE sample_namespace_gates (
    name TEXT PRIMARY KEY,
    held INTEGER NOT NULL,
    parked INTEGER NOT NULL,
    opens_at INTEGER,  
    idle_at INTEGER NOT NULL,  
    starts INTEGER NOT NULL,  
    drawn REAL NOT NULL,  
    drawn_at INTEGER NOT NULL,
    reservations TEXT,  
    check_at INTEGER NOT NULL DEFAULT 0  
) WITHOUT ROWID;
INSERT INTO "sample_namespace_gates" VALUES('Concurrency:task:limited:',1,1,NULL,0,0,0.0,0,NULL,0);
INSERT INTO "sample_namespace_gates" VALUES('Ordered:task:ordered:',0,1,NULL,0,0,0.0,0,NULL,0);
CREATE TABLE sample_namespace_jobs (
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
    followup_since INTEGER,  
    holder TEXT,
    token TEXT,
    outcome TEXT,  
    request TEXT,
    has_followup INTEGER,  
    keep_completed INTEGER,
    keep_cancelled INTEGER,
    keep_failed INTEGER,
    parked_on TEXT,
    woken_from TEXT,  
    permits TEXT,  
    dedupe TEXT,  
    keys TEXT,
    ordered_gates TEXT,  
    spec TEXT,
    args TEXT,  
    errors TEXT,
    progress TEXT,
    result TEXT,
    rank INTEGER NOT NULL DEFAULT 0,  
    line TEXT,  
    fair_line TEXT,  
    direct INTEGER,  
    holder_end TEXT,  
    room BLOB  
);
INSERT INTO "sample_namespace_jobs" VALUES(1,'completed',1,'completed',0,3,1,1800000000000000,1800000000000000,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,'01a2cd249e4beedae46070f411ad:1','completed',NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null,"meta":{"kept":"yes"}}','{"word":"é \"雪\" \u0000"}',NULL,NULL,'"é \"雪\" \u0000"',0,NULL,NULL,1,'1ad',NULL);
INSERT INTO "sample_namespace_jobs" VALUES(2,'failed',2,'failed',0,4,1,1800000000000000,1800000000000000,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,'01a2cd249e4beedae46070f411ad:1','failed',NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null,"attempts":1}','{"word":"failed"}','[{"attempt":1,"at":1800000000000000,"type":"ValueError","message":"too early","traceback":"Traceback","started":1800000000000000}]',NULL,NULL,0,NULL,NULL,NULL,'1ad',NULL);
INSERT INTO "sample_namespace_jobs" VALUES(3,'retrying',2,'retrying',0,5,1,1800000000000000,1800000600000000,1800000000000000,NULL,NULL,NULL,NULL,NULL,'01a2cd249e4beedae46070f411ad:1','retrying',NULL,1,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"retrying"}','[{"attempt":1,"at":1800000000000000,"type":"ValueError","message":"too early","traceback":"Traceback","started":1800000000000000}]',NULL,NULL,0,NULL,NULL,NULL,'1ad',NULL);
INSERT INTO "sample_namespace_jobs" VALUES(4,'waiting',1,'waiting',0,2,0,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null,"awaits":true,"tied":null,"holes":"1554c1a13bed"}','{"word":"future_result:1554c1a13bed:0"}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,X'');
INSERT INTO "sample_namespace_jobs" VALUES(5,'scheduled',1,'scheduled',0,1,0,1800000000000000,1800000600000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"scheduled"}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,X'');
INSERT INTO "sample_namespace_jobs" VALUES(6,'cancelled',1,'cancelled',0,2,0,1800000000000000,1800000000000000,NULL,1800000000000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"cancelled"}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "sample_namespace_jobs" VALUES(7,'sleeping',3,'scheduled',0,4,0,1800000000000000,1800000600000000,1800000000000000,NULL,NULL,NULL,NULL,NULL,'01a2cd249e4beedae46070f411ad:1','scheduled',NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null,"first_started_at":1800000000000000}','{"word":"sleeping"}',NULL,NULL,NULL,0,NULL,NULL,NULL,'1ad',NULL);
INSERT INTO "sample_namespace_jobs" VALUES(8,'front',4,'scheduled',0,1,0,1800000000000000,1800000600000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'[["Ordered:task:ordered:",false]]','{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"front"}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,X'');
INSERT INTO "sample_namespace_jobs" VALUES(9,'behind',4,'ready',-1,1,0,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'Ordered:task:ordered:',NULL,NULL,NULL,NULL,'[["Ordered:task:ordered:",false]]','{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"behind"}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,X'');
INSERT INTO "sample_namespace_jobs" VALUES(10,'running',5,'running',0,2,1,1800000000000000,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,'fetch-gone','fetch-gone:1',NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,'Concurrency:task:limited:',NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"running"}',NULL,'[40,"under way"]',NULL,0,NULL,NULL,1,'one',NULL);
INSERT INTO "sample_namespace_jobs" VALUES(11,'parked',5,'ready',0,1,0,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,'Concurrency:task:limited:',NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"parked"}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "sample_namespace_jobs" VALUES(12,'ready',6,'ready',5,1,0,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"ready"}',NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,X'');
INSERT INTO "sample_namespace_jobs" VALUES(13,'keyed',7,'ready',0,1,0,1800000000000000,1800000000000000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,'a51cc9e6678c025a7aeebaca875f7cfe',NULL,NULL,'{"backoff":["fixed",600000000,null,0.0],"keep":null}','{"word":"keyed"}',NULL,NULL,NULL,0,NULL,NULL,1,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000');
CREATE TABLE sample_namespace_keys (key TEXT PRIMARY KEY, seq INTEGER NOT NULL, frees TEXT, until INTEGER) WITHOUT ROWID;
INSERT INTO "sample_namespace_keys" VALUES('a51cc9e6678c025a7aeebaca875f7cfe',13,'started',NULL);
CREATE TABLE sample_namespace_lanes (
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
    head INTEGER,  
    UNIQUE (queue, task)
);
INSERT INTO "sample_namespace_lanes" VALUES(1,'default','echo',1,1,0,0,0,1,0,1,1,1,0,0,0,NULL);
INSERT INTO "sample_namespace_lanes" VALUES(2,'default','early',0,0,0,0,1,0,1,0,2,0,1,0,0,NULL);
INSERT INTO "sample_namespace_lanes" VALUES(3,'default','steps',0,1,0,0,0,0,0,0,1,0,0,0,0,NULL);
INSERT INTO "sample_namespace_lanes" VALUES(4,'default','ordered',0,1,1,0,0,0,0,0,0,0,0,0,0,NULL);
INSERT INTO "sample_namespace_lanes" VALUES(5,'default','limited',0,0,1,1,0,0,0,0,1,0,0,0,0,NULL);
INSERT INTO "sample_namespace_lanes" VALUES(6,'other','echo',0,0,1,0,0,0,0,0,0,0,0,0,0,NULL);
INSERT INTO "sample_namespace_lanes" VALUES(7,'default','unique',0,0,1,0,0,0,0,0,0,0,0,0,0,13);
CREATE TABLE sample_namespace_meta (
    treadle_format INTEGER NOT NULL,
    seq INTEGER NOT NULL DEFAULT 0,  
    wakeups INTEGER NOT NULL DEFAULT 0,  
    oldest_release TEXT,  
    seal TEXT,  
    seen_run_at INTEGER NOT NULL DEFAULT 0,  
    seen_seq INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "sample_namespace_meta" VALUES(2,13,25,'0.2.0',NULL,0,0);
CREATE TABLE sample_namespace_ordered (
    gate TEXT,
    place INTEGER,
    seq INTEGER NOT NULL,
    PRIMARY KEY (gate, place),
    UNIQUE (seq, gate)
) WITHOUT ROWID;
INSERT INTO "sample_namespace_ordered" VALUES('Ordered:task:ordered:',8,8);
INSERT INTO "sample_namespace_ordered" VALUES('Ordered:task:ordered:',9,9);
CREATE TABLE sample_namespace_owners (
    id TEXT PRIMARY KEY,
    number INTEGER NOT NULL,  
    seen_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    about TEXT
) WITHOUT ROWID;
INSERT INTO "sample_namespace_owners" VALUES('01a2cd249e4beedae46070f411ad',1,1800000000000000,1800000000000000,'{"host": "vm", "pid": 25245, "queues": null, "tasks": ["echo", "unique", "limited", "ordered", "early", "steps"], "cursors": [], "slots": 10, "since": 1800000000000000, "lease": 15000000, "limits": "d0e21bb41565d768859ee1cb5b412efc"}');
INSERT INTO "sample_namespace_owners" VALUES('fetch-gone',1,1800000000000000,1800000060000000,NULL);
CREATE TABLE sample_namespace_payloads (seq INTEGER PRIMARY KEY, needs TEXT, args TEXT);
INSERT INTO "sample_namespace_payloads" VALUES(4,'["retrying"]',NULL);
CREATE TABLE sample_namespace_ranks (
    name TEXT PRIMARY KEY,
    rank INTEGER NOT NULL,
    forget_at INTEGER,  
    check_at INTEGER  
) WITHOUT ROWID;
CREATE TABLE sample_namespace_records (scope TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (scope, name));
INSERT INTO "sample_namespace_records" VALUES('schedules','hourly','[{"cron":null,"tz":"UTC","every":3600000000,"start":null,"times":null,"missed":"run","overlap":"allow","settings":{}},{"task":"echo","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}},"{\"word\":\"tick\"}","{\"timing\":\"[null,\\\"UTC\\\",3600000000,null]\",\"began\":1800000000000000,\"passed\":1800000000000000,\"ticks\":0,\"last_job\":null,\"spent\":{\"616d268d9c226b44e803\":0},\"ended_by\":null,\"name\":\"\",\"withdrawn\":null,\"grace\":0}"]');
INSERT INTO "sample_namespace_records" VALUES('agenda','00001800003600000000 hourly','hourly');
INSERT INTO "sample_namespace_records" VALUES('limits','task:limited','[{"name":"Concurrency:task:limited:","keyed":false,"per":[],"max":1,"period":null,"burst":null}]');
INSERT INTO "sample_namespace_records" VALUES('limits','task:ordered','[{"name":"Ordered:task:ordered:","keyed":false,"per":[],"max":1,"period":null,"burst":null,"kind":"ordered","skip_failed":false}]');
INSERT INTO "sample_namespace_records" VALUES('tasks','echo','{"task":"echo","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO "sample_namespace_records" VALUES('tasks','unique','{"task":"unique","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null,"dedupe":{"kind":"Unique","per":null,"key":null,"frees":"started","pause":null,"max_wait":null}},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO "sample_namespace_records" VALUES('tasks','limited','{"task":"limited","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[{"kind":"Concurrency","name":"Concurrency:task:limited:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}],"schedules":{}}');
INSERT INTO "sample_namespace_records" VALUES('tasks','ordered','{"task":"ordered","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[{"kind":"Ordered","name":"Ordered:task:ordered:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}],"schedules":{}}');
INSERT INTO "sample_namespace_records" VALUES('tasks','early','{"task":"early","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO "sample_namespace_records" VALUES('tasks','steps','{"task":"steps","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO "sample_namespace_records" VALUES('declared','d0e21bb41565d768859ee1cb5b412efc','{"task:limited":{"max_size":null,"limits":[{"kind":"Concurrency","name":"Concurrency:task:limited:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}]},"task:ordered":{"max_size":null,"limits":[{"kind":"Ordered","name":"Ordered:task:ordered:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}]}}');
INSERT INTO "sample_namespace_records" VALUES('declared','edition','01a2cd249e502b1ffc5bdce4f6df 01a2cd249e5882af56037fa1693f');
INSERT INTO "sample_namespace_records" VALUES('job:retrying','dependant:waiting','result');
INSERT INTO "sample_namespace_records" VALUES('job:waiting','need:retrying','result');
INSERT INTO "sample_namespace_records" VALUES('job:sleeping','step:0:first','{"kind":"step","state":"completed","order":1,"started_at":1800000000000000,"finished_at":1800000000000000} "step"');
INSERT INTO "sample_namespace_records" VALUES('job:sleeping','step:0:nap','{"kind":"sleep","state":"waiting","order":2,"started_at":1800000000000000} [1800000600000000,0]');
INSERT INTO "sample_namespace_records" VALUES('history:reports','01800000000000000 01a2cd249e86093c0fd8c8936553','{"early":[0,1,1,[0,0],[0,0,2]],"echo":[1,0,0,[0,0,1],[0,0,1]],"steps":[0,0,0,[0,0],[0,0,1]]}');
CREATE TABLE sample_namespace_starts (
    gate TEXT,
    number INTEGER,
    at INTEGER NOT NULL,
    cost INTEGER NOT NULL DEFAULT 1,
    PRIMARY KEY (gate, number)
) WITHOUT ROWID;
CREATE INDEX sample_namespace_tasks ON sample_namespace_lanes (task);
CREATE INDEX sample_namespace_busy ON sample_namespace_lanes (id) WHERE head IS NOT NULL;
CREATE INDEX sample_namespace_direct ON sample_namespace_jobs (lane) WHERE direct IS NOT NULL;
CREATE INDEX sample_namespace_ready ON sample_namespace_jobs (lane, priority, rank, seq)
WHERE direct IS NULL AND state = 'ready' AND parked_on IS NULL;
CREATE INDEX sample_namespace_parked ON sample_namespace_jobs (parked_on, lane, priority, rank, seq)
WHERE parked_on != 'in line' AND parked_on != 'in fair line';
CREATE INDEX sample_namespace_lined ON sample_namespace_jobs (line, lane, priority, seq) WHERE line IS NOT NULL;
CREATE INDEX sample_namespace_fair ON sample_namespace_jobs (fair_line, lane, priority, seq) WHERE fair_line IS NOT NULL;
CREATE INDEX sample_namespace_due ON sample_namespace_jobs (run_at) WHERE state = 'scheduled' OR state = 'retrying';
CREATE INDEX sample_namespace_held ON sample_namespace_jobs (holder_end) WHERE holder IS NOT NULL;
CREATE INDEX sample_namespace_listed ON sample_namespace_jobs (lane, state) WHERE direct IS NULL AND state != 'running';
CREATE INDEX sample_namespace_expiring ON sample_namespace_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX sample_namespace_followups ON sample_namespace_jobs (followup_since) WHERE followup_since IS NOT NULL;
CREATE INDEX sample_namespace_prunable ON sample_namespace_jobs (prune_at) WHERE prune_at IS NOT NULL AND followup_since IS NULL;
CREATE INDEX sample_namespace_spent ON sample_namespace_keys (until) WHERE until IS NOT NULL;
CREATE INDEX sample_namespace_opening ON sample_namespace_gates (opens_at) WHERE opens_at IS NOT NULL;
CREATE INDEX sample_namespace_idle ON sample_namespace_gates (check_at) WHERE held = 0 AND parked = 0;
CREATE INDEX sample_namespace_forgettable ON sample_namespace_ranks (check_at) WHERE check_at IS NOT NULL;
COMMIT;
