BEGIN TRANSACTION;
CREATE TABLE evidence (
	problem_id INTEGER NOT NULL,
	format INTEGER NOT NULL,
	revision INTEGER NOT NULL,
	features TEXT NOT NULL,
	trials TEXT NOT NULL,
	PRIMARY KEY (problem_id),
	FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "evidence" VALUES(1,1,1,'{}','[]');
CREATE TABLE predictors (
	operation TEXT NOT NULL,
	device TEXT NOT NULL,
	format INTEGER NOT NULL,
	revision INTEGER NOT NULL,
	digest TEXT NOT NULL,
	arrays BLOB NOT NULL,
	PRIMARY KEY (operation, device)
);
INSERT INTO "predictors" VALUES('op','gpu',1,1,'381d5d94e168a810',X'617272617973');
CREATE TABLE problems (
	id INTEGER NOT NULL,
	operation TEXT NOT NULL,
	problem TEXT NOT NULL,
	device TEXT NOT NULL,
	toolchain TEXT NOT NULL,
	label TEXT NOT NULL,
	flops DOUBLE NOT NULL,
	min_bytes BIGINT NOT NULL,
	search INTEGER NOT NULL,
	settled BOOLEAN NOT NULL,
	forced_by TEXT,
	PRIMARY KEY (id),
	UNIQUE (operation, problem, device, toolchain)
);
INSERT INTO "problems" VALUES(1,'op','{}','gpu','t','''; DROP--',1.0,8,1,1,NULL);
CREATE TABLE trials (
	id INTEGER NOT NULL,
	problem_id INTEGER NOT NULL,
	search INTEGER NOT NULL,
	stage TEXT NOT NULL,
	instance TEXT NOT NULL,
	fingerprint TEXT NOT NULL,
	status TEXT NOT NULL,
	time_us DOUBLE,
	reason TEXT,
	elapsed_s DOUBLE NOT NULL,
	created DATETIME NOT NULL,
	PRIMARY KEY (id),
	FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "trials" VALUES(1,1,1,'search','f:a=1','code','ok',2.0,NULL,0.0,'2026-12-25 15:05:24');
CREATE TABLE tuner_schema (
	version INTEGER NOT NULL
);
INSERT INTO "tuner_schema" VALUES(2);
CREATE TABLE winners (
	problem_id INTEGER NOT NULL,
	fingerprint TEXT NOT NULL,
	instance TEXT NOT NULL,
	time_us DOUBLE NOT NULL,
	spread_us DOUBLE NOT NULL,
	default_us DOUBLE,
	torch_us DOUBLE,
	ceiling_bytes_per_s DOUBLE,
	created DATETIME NOT NULL,
	PRIMARY KEY (problem_id, fingerprint),
	FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "winners" VALUES(1,'code','f:a=1',2.0,0.1,3.0,NULL,NULL,'2026-12-25 15:05:24');
CREATE INDEX ix_trials_problem_id ON trials (problem_id);
CREATE INDEX ix_evidence_revision ON evidence (revision);
COMMIT;
