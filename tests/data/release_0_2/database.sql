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
INSERT INTO "evidence" VALUES(1,1,1,'{"family=columns": 5.0, "flops": 3.3, "x.elements": 4.667, "x.inner": 2.828, "x.next": 0.914, "x.size": 2.828, "x.vector": 0.943, "x.transposed": 0.0, "y.elements": 2.89, "y.inner": 2.828, "y.next": 0.0, "y.size": 2.828, "y.vector": 0.943, "y.transposed": 0.0, "dims=(0,)": 0.7, "kind=sum": 0.7, "compute_dtype=torch.float32": 0.7, "out_dtype=torch.float32": 0.7}','{"default": "columns:m_warps=1,k_warps=2,m_tile=16,k_tile=16,width=4,split=1,strategy=divmod", "flops": 96, "min_bytes": 448, "run_time": {"rows": {"split": 1.0}, "columns": {"split": 1.0}}, "outcomes": [["rows:m_warps=4,k_warps=1,m_tile=16,k_tile=8,width=1,split=1,strategy=divmod", 1.0, 1, 4], ["columns:m_warps=1,k_warps=2,m_tile=16,k_tile=16,width=4,split=1,strategy=divmod", 1.0216, 1, 2], ["columns:m_warps=1,k_warps=8,m_tile=16,k_tile=128,width=4,split=1,strategy=divmod", 1.0735, 1, 8], ["columns:m_warps=1,k_warps=2,m_tile=8,k_tile=256,width=4,split=1,strategy=divmod", 2.2402, 2, 2], ["columns:m_warps=1,k_warps=8,m_tile=8,k_tile=512,width=4,split=1,strategy=divmod", 2.6698, 2, 8], ["rows:m_warps=4,k_warps=2,m_tile=16,k_tile=256,width=1,split=3,strategy=divmod", 2.8177, 3, 8], ["columns:m_warps=1,k_warps=4,m_tile=16,k_tile=64,width=4,split=3,strategy=divmod", 2.9792, 3, 4], ["columns:m_warps=1,k_warps=2,m_tile=16,k_tile=256,width=4,split=3,strategy=divmod", 3.0, 3, 2], ["columns:m_warps=1,k_warps=8,m_tile=8,k_tile=2048,width=4,split=3,strategy=divmod", 3.0, 6, 8], ["columns:m_warps=1,k_warps=8,m_tile=8,k_tile=512,width=4,split=3,strategy=divmod", 3.0, 6, 8], ["rows:m_warps=1,k_warps=8,m_tile=1,k_tile=4096,width=1,split=2,strategy=divmod", 3.0, 32, 8], ["rows:m_warps=1,k_warps=8,m_tile=4,k_tile=512,width=1,split=3,strategy=divmod", 3.0, 12, 8]]}');
INSERT INTO "evidence" VALUES(2,1,2,'{"family=config": 5.0, "flops": 0.0, "x.elements": 6.6, "x.inner": 4.0, "x.next": 1.292, "x.size": 4.0, "x.vector": 1.333, "x.transposed": 0.0, "tensors=(''x fp32'',)": 0.7, "key_x=6_16@f919a7b0": 0.7}','{"default": "config:BLOCK=2,WAY=kernel,num_stages=3,num_warps=4", "flops": 0, "min_bytes": 384, "run_time": {"config": {}}, "outcomes": [["config:BLOCK=none,WAY=torch.sum,num_stages=3,num_warps=4", 1.0, 1, 1], ["config:BLOCK=2,WAY=kernel,num_stages=3,num_warps=4", 3.0, 1, 1], ["config:BLOCK=4,WAY=kernel,num_stages=3,num_warps=4", 3.0, 1, 1]]}');
INSERT INTO "evidence" VALUES(3,1,3,'{"family=config": 5.0, "flops": 0.0, "x.elements": 3.81, "x.inner": 2.309, "x.next": 0.746, "x.size": 2.309, "x.vector": 0.77, "x.transposed": 0.0, "index.elements": 3.81, "index.inner": 3.802, "index.next": 0.0, "index.size": 3.464, "index.vector": 0.77, "index.transposed": 0.0, "y.elements": 3.81, "y.inner": 3.802, "y.next": 0.0, "y.size": 2.309, "y.vector": 0.77, "y.transposed": 0.0, "tensors=(''x fp32'', ''index int64'', ''y fp32'')": 0.7, "key_n": 3.506}','{"default": "config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4", "flops": 0, "min_bytes": 1536, "run_time": {"config": {}}, "outcomes": [["config:BLOCK=128,FN=halved@15d92e09,num_stages=3,num_warps=4", 1.0, 1, 4], ["config:BLOCK=8,FN=halved@15d92e09,num_stages=3,num_warps=4", 1.7939, 12, 4], ["config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4", 3.0, 24, 4]]}');
INSERT INTO "evidence" VALUES(4,1,4,'{"family=config": 5.0, "flops": 0.0, "x.elements": 3.81, "x.inner": 2.309, "x.next": 0.746, "x.size": 2.309, "x.vector": 0.77, "x.transposed": 0.0, "index.elements": 1.83, "index.inner": 1.732, "index.next": 0.0, "index.size": 3.464, "index.vector": 0.77, "index.transposed": 0.0, "y.elements": 1.83, "y.inner": 1.732, "y.next": 0.0, "y.size": 2.309, "y.vector": 0.77, "y.transposed": 0.0, "tensors=(''x fp32'', ''index int64'', ''y fp32'')": 0.7, "key_n": 1.585}','{"default": "config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4", "flops": 0, "min_bytes": 480, "run_time": {"config": {}}, "outcomes": [["config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4", 1.0, 2, 4], ["config:BLOCK=8,FN=halved@15d92e09,num_stages=3,num_warps=4", 1.1328, 1, 4]]}');
CREATE TABLE predictors (
	operation TEXT NOT NULL, 
	device TEXT NOT NULL, 
	format INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	arrays BLOB NOT NULL, 
	PRIMARY KEY (operation, device)
);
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
INSERT INTO "problems" VALUES(1,'reduce','{"compute_dtype":"fp32","dims":[0],"kind":"sum","out_dtype":"fp32","x":{"dtype":"fp32","shape":[6,16],"strides":[16,1]}}','interpreter','triton 3.8.0, torch 2.14.1+cu130','sum 6x16 fp32 dims 0',96.0,448,1,1,NULL);
INSERT INTO "problems" VALUES(2,'release.column_sums','{"key_x":"6_16@f919a7b0","tensors":["x fp32"]}','interpreter','triton 3.8.0, torch 2.14.1+cu130','x=6x16 fp32',0.0,384,1,1,NULL);
INSERT INTO "problems" VALUES(3,'program.gather','{"key_n":128,"tensors":["x fp32","index int64","y fp32"]}','interpreter','triton 3.8.0, torch 2.14.1+cu130','n=128 fp32/int64',0.0,1536,1,1,NULL);
INSERT INTO "problems" VALUES(4,'program.gather','{"key_n":8,"tensors":["x fp32","index int64","y fp32"]}','interpreter','triton 3.8.0, torch 2.14.1+cu130','n=8 fp32/int64',0.0,480,1,1,NULL);
CREATE TABLE saved_calls (
	problem_id INTEGER NOT NULL, 
	call TEXT NOT NULL, 
	PRIMARY KEY (problem_id), 
	FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "saved_calls" VALUES(2,'{"args": [{"tensor": "x"}], "kwargs": {}, "grid": [1], "tensors": {"x": {"dtype": "fp32", "shape": [6, 16], "strides": [16, 1], "region": 0, "offset": 0, "range": [0.0, 95.0]}}, "regions": [[384, 192]]}');
INSERT INTO "saved_calls" VALUES(3,'{"args": [{"tensor": "x"}, {"tensor": "index"}, {"tensor": "y"}, 96], "kwargs": {}, "grid": {"reads": ["BLOCK"], "rows": [[[4], [24]], [[8], [12]], [[128], [1]], [[256], [1]]]}, "tensors": {"x": {"dtype": "fp32", "shape": [6, 16], "strides": [16, 1], "region": 0, "offset": 0, "range": [0.0, 95.0]}, "index": {"dtype": "int64", "shape": [96], "strides": [1], "region": 2, "offset": 0}, "y": {"dtype": "fp32", "shape": [96], "strides": [1], "region": 1, "offset": 0, "range": [0.0, 1.74e-43]}}, "regions": [[384, 192], [384, 320], [768, 384]]}');
INSERT INTO "saved_calls" VALUES(4,'{"args": [{"tensor": "x"}, {"tensor": "index"}, {"tensor": "y"}, 8], "kwargs": {}, "grid": {"reads": ["BLOCK"], "rows": [[[4], [2]], [[8], [1]], [[128], [1]], [[256], [1]]]}, "tensors": {"x": {"dtype": "fp32", "shape": [6, 16], "strides": [16, 1], "region": 0, "offset": 0, "range": [0.0, 95.0]}, "index": {"dtype": "int64", "shape": [8], "strides": [1], "region": 1, "offset": 0}, "y": {"dtype": "fp32", "shape": [8], "strides": [1], "region": 2, "offset": 0, "range": [0.0, 1.16e+27]}}, "regions": [[384, 192], [64, 128], [32, 448]]}');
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
	registers INTEGER, 
	spills INTEGER, 
	shared_bytes INTEGER, 
	PRIMARY KEY (id), 
	FOREIGN KEY(problem_id) REFERENCES problems (id)
);
INSERT INTO "trials" VALUES(1,1,1,'search','columns:m_warps=1,k_warps=2,m_tile=16,k_tile=16,width=4,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:182a0a11ed17be16:interpreter:0:1:32','ok',7.20908800002462157863e+03,NULL,4.47745616000020163482e-01,'2026-12-31 03:53:23',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(2,1,1,'search','rows:m_warps=4,k_warps=1,m_tile=16,k_tile=8,width=1,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:2414d323c3e8aa55:interpreter:0:1:32','slow',1.42976760000124158977e+04,NULL,4.68610261000037553458e-01,'2026-12-31 03:53:23',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(3,1,1,'search','columns:m_warps=1,k_warps=8,m_tile=8,k_tile=512,width=4,split=3,strategy=divmod','46a527fb0497031b:4ccc437e8189c557:21257615bb728ee3:interpreter:0:1:32','slow',3.81672249999951454816e+04,NULL,0.529251003000013,'2026-12-31 03:53:23',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(4,1,1,'search','rows:m_warps=1,k_warps=8,m_tile=4,k_tile=512,width=1,split=3,strategy=divmod','46a527fb0497031b:4ccc437e8189c557:7640656f88e87ef3:interpreter:0:1:32','slow',6.88896709999653394321e+04,NULL,7.95452155000020866282e-01,'2026-12-31 03:53:23',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(5,1,1,'search','columns:m_warps=1,k_warps=8,m_tile=16,k_tile=128,width=4,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:02059225aeb8591d:interpreter:0:1:32','ok',7.36098400000173569424e+03,NULL,8.16523268000025836954e-01,'2026-12-31 03:53:24',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(6,1,1,'search','rows:m_warps=4,k_warps=2,m_tile=16,k_tile=256,width=1,split=3,strategy=divmod','46a527fb0497031b:4ccc437e8189c557:2ccbf84dbc08e54f:interpreter:0:1:32','slow',2.20344309999518372933e+04,NULL,0.909429436000039,'2026-12-31 03:53:24',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(7,1,1,'search','columns:m_warps=1,k_warps=4,m_tile=16,k_tile=64,width=4,split=3,strategy=divmod','46a527fb0497031b:4ccc437e8189c557:81db4a162412c68f:interpreter:0:1:32','slow',2.32974560000229757861e+04,NULL,1.00896932599999900048e+00,'2026-12-31 03:53:24',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(8,1,1,'search','rows:m_warps=1,k_warps=8,m_tile=1,k_tile=4096,width=1,split=2,strategy=divmod','46a527fb0497031b:4ccc437e8189c557:af86a4f2cb77c8a5:interpreter:0:1:32','slow',1.60965515999976109019e+05,NULL,1.70458826300000509945e+00,'2026-12-31 03:53:24',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(9,1,1,'search','columns:m_warps=1,k_warps=8,m_tile=8,k_tile=2048,width=4,split=3,strategy=divmod','46a527fb0497031b:4ccc437e8189c557:94c9858ba0cdcb51:interpreter:0:1:32','slow',3.92188040000291948672e+04,NULL,1.9161410650000334499e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(10,1,1,'search','columns:m_warps=1,k_warps=2,m_tile=8,k_tile=256,width=4,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:e2bbff290a5dd978:interpreter:0:1:32','slow',1.96433020000199576315e+04,NULL,1.99434573700000328244e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(11,1,1,'search','columns:m_warps=1,k_warps=2,m_tile=16,k_tile=256,width=4,split=3,strategy=divmod','46a527fb0497031b:4ccc437e8189c557:d71ed607de77e119:interpreter:0:1:32','slow',2.4461572999996405997e+04,NULL,2.11686376600005132786e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(12,1,1,'search','columns:m_warps=1,k_warps=8,m_tile=8,k_tile=512,width=4,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:236808c62a167af6:interpreter:0:1:32','slow',2.08783960000005208712e+04,NULL,2.19242897899999888977e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(13,1,1,'final','columns:m_warps=1,k_warps=2,m_tile=16,k_tile=16,width=4,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:182a0a11ed17be16:interpreter:0:1:32','ok',6.04327799999282433418e+03,NULL,2.43172384700000066004e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(14,1,1,'final','columns:m_warps=1,k_warps=8,m_tile=16,k_tile=128,width=4,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:02059225aeb8591d:interpreter:0:1:32','ok',6.35015599999633195693e+03,NULL,2.43739261600001100305e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(15,1,1,'final','rows:m_warps=4,k_warps=1,m_tile=16,k_tile=8,width=1,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:2414d323c3e8aa55:interpreter:0:1:32','ok',5.91557799998554401099e+03,NULL,2.44596576899999718079e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(16,1,1,'final','columns:m_warps=1,k_warps=2,m_tile=8,k_tile=256,width=4,split=1,strategy=divmod','d0c9f477695e553f:4ccc437e8189c557:e2bbff290a5dd978:interpreter:0:1:32','ok',1.32519050000041715975e+04,NULL,2.45682238000000552347e+00,'2026-12-31 03:53:25',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(17,2,1,'search','config:BLOCK=2,WAY=kernel,num_stages=3,num_warps=4','d2026a7bbeda3a57:18c4ae5ac141f7dd:94368c3e6e5b776f:interpreter:0:1:32','ok',2.26987620000045353663e+04,NULL,8.77627687000028799957e-01,'2026-12-31 03:53:26',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(18,2,1,'search','config:BLOCK=4,WAY=kernel,num_stages=3,num_warps=4','d2026a7bbeda3a57:18c4ae5ac141f7dd:c9726bd1e11ba312:interpreter:0:1:32','ok',1.48564400000168461701e+04,NULL,9.15387984999995296675e-01,'2026-12-31 03:53:26',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(19,2,1,'search','config:BLOCK=none,WAY=torch.sum,num_stages=3,num_warps=4','d2026a7bbeda3a57:18c4ae5ac141f7dd:799a7b472cd59cf9:interpreter:0:1:32','ok',6.16019999597483547404e+01,NULL,9.22921377000022857828e-01,'2026-12-31 03:53:26',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(20,2,1,'configs','4bbf67baff7d197ae40268f8','d2026a7bbeda3a57:18c4ae5ac141f7dd:94368c3e6e5b776f:interpreter:0:1:32','ok',NULL,NULL,0.0,'2026-12-31 03:53:26',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(21,2,1,'final','config:BLOCK=none,WAY=torch.sum,num_stages=3,num_warps=4','d2026a7bbeda3a57:18c4ae5ac141f7dd:799a7b472cd59cf9:interpreter:0:1:32','ok',2.29842999942775350064e+02,NULL,1.08627406199997267322e+00,'2026-12-31 03:53:26',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(22,2,1,'final','config:BLOCK=4,WAY=kernel,num_stages=3,num_warps=4','d2026a7bbeda3a57:18c4ae5ac141f7dd:c9726bd1e11ba312:interpreter:0:1:32','ok',1.0336654999946404132e+04,NULL,1.09473571899997068612e+00,'2026-12-31 03:53:26',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(23,2,1,'final','config:BLOCK=2,WAY=kernel,num_stages=3,num_warps=4','d2026a7bbeda3a57:18c4ae5ac141f7dd:94368c3e6e5b776f:interpreter:0:1:32','ok',20748.5829999996,NULL,1.09752875700002050507e+00,'2026-12-31 03:53:26',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(24,3,1,'search','config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:9a7f70f0b36e9400:interpreter:0:1:32','ok',2.85807599999543526791e+04,NULL,7.41230297000015525554e-01,'2026-12-31 03:53:27',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(25,3,1,'search','config:BLOCK=8,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:062daddfc216a0f9:interpreter:0:1:32','ok',1.97154300000192961306e+04,NULL,9.3937712299998565868e-01,'2026-12-31 03:53:27',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(26,3,1,'search','config:BLOCK=128,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:af5f9c6236cdc693:interpreter:0:1:32','ok',1.02573259999871879699e+04,NULL,1.13006068300001061288e+00,'2026-12-31 03:53:28',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(27,3,1,'configs','d1ffdaaa2ed220fe12b843be','2b9fda4ef59e5e74:0dce9ff10a30bb65:9a7f70f0b36e9400:interpreter:0:1:32','ok',NULL,NULL,0.0,'2026-12-31 03:53:28',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(28,3,1,'final','config:BLOCK=128,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:af5f9c6236cdc693:interpreter:0:1:32','ok',1.25974310000174227752e+04,NULL,1.65144298400002753623e+00,'2026-12-31 03:53:28',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(29,3,1,'final','config:BLOCK=8,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:062daddfc216a0f9:interpreter:0:1:32','ok',2.25986630000534205464e+04,NULL,1.67440936499997405917e+00,'2026-12-31 03:53:28',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(30,3,1,'final','config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:9a7f70f0b36e9400:interpreter:0:1:32','ok',4.53789869999354777974e+04,NULL,1.68444830600003569998e+00,'2026-12-31 03:53:28',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(31,4,1,'search','config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:9a7f70f0b36e9400:interpreter:0:1:32','ok',1.06661169999142657616e+04,NULL,5.98943106999968222226e-01,'2026-12-31 03:53:29',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(32,4,1,'search','config:BLOCK=8,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:062daddfc216a0f9:interpreter:0:1:32','ok',1.03387890000021798186e+04,NULL,7.03315299999985654721e-01,'2026-12-31 03:53:29',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(33,4,1,'configs','d1ffdaaa2ed220fe','2b9fda4ef59e5e74:0dce9ff10a30bb65:9a7f70f0b36e9400:interpreter:0:1:32','ok',NULL,NULL,0.0,'2026-12-31 03:53:29',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(34,4,1,'final','config:BLOCK=8,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:062daddfc216a0f9:interpreter:0:1:32','ok',1.2331802000062452862e+04,NULL,9.47685170999989168194e-01,'2026-12-31 03:53:29',NULL,NULL,NULL);
INSERT INTO "trials" VALUES(35,4,1,'final','config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4','2b9fda4ef59e5e74:0dce9ff10a30bb65:9a7f70f0b36e9400:interpreter:0:1:32','ok',1.08865859999696112936e+04,NULL,0.971627097999999,'2026-12-31 03:53:29',NULL,NULL,NULL);
CREATE TABLE tuner_schema (
	version INTEGER NOT NULL
);
INSERT INTO "tuner_schema" VALUES(3);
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
INSERT INTO "winners" VALUES(1,'d0c9f477695e553f:4ccc437e8189c557:2414d323c3e8aa55:interpreter:0:1:32','rows:m_warps=4,k_warps=1,m_tile=16,k_tile=8,width=1,split=1,strategy=divmod',5.91557799998554401099e+03,1.25898900000720459502e+03,6.04327799999282433418e+03,NULL,NULL,'2026-12-31 03:53:25');
INSERT INTO "winners" VALUES(2,'d2026a7bbeda3a57:18c4ae5ac141f7dd:799a7b472cd59cf9:interpreter:0:1:32','config:BLOCK=none,WAY=torch.sum,num_stages=3,num_warps=4',2.29842999942775350064e+02,6.4755599998989055166e+02,20748.5829999996,NULL,NULL,'2026-12-31 03:53:26');
INSERT INTO "winners" VALUES(3,'2b9fda4ef59e5e74:0dce9ff10a30bb65:af5f9c6236cdc693:interpreter:0:1:32','config:BLOCK=128,FN=halved@15d92e09,num_stages=3,num_warps=4',1.25974310000174227752e+04,5.73875899999620742164e+03,4.53789869999354777974e+04,NULL,NULL,'2026-12-31 03:53:28');
INSERT INTO "winners" VALUES(4,'2b9fda4ef59e5e74:0dce9ff10a30bb65:9a7f70f0b36e9400:interpreter:0:1:32','config:BLOCK=4,FN=halved@15d92e09,num_stages=3,num_warps=4',1.08865859999696112936e+04,2.42866449997336530941e+03,1.08865859999696112936e+04,NULL,NULL,'2026-12-31 03:53:29');
CREATE INDEX ix_trials_problem_id ON trials (problem_id);
CREATE INDEX ix_evidence_revision ON evidence (revision);
COMMIT;
