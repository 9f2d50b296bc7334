SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA golden;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE golden.events (
    name bytea NOT NULL,
    revision bigint NOT NULL,
    step bigint NOT NULL,
    event text NOT NULL,
    attempt integer,
    scope bytea,
    intent text,
    token bigint,
    text bytea,
    evidence text,
    category text,
    at double precision NOT NULL,
    host bytea NOT NULL,
    pid bigint NOT NULL
);
CREATE TABLE golden.journal (
    only_row boolean DEFAULT true NOT NULL,
    recovery_evidence_format integer NOT NULL,
    mode integer NOT NULL,
    timeline text,
    copy_id text,
    CONSTRAINT journal_only_row_check CHECK (only_row)
);
CREATE TABLE golden.operations (
    name bytea NOT NULL,
    revision bigint,
    step bigint NOT NULL,
    state text NOT NULL,
    attempt integer,
    scope bytea,
    intent text,
    token bigint,
    owner_host bytea,
    owner_pid bigint,
    lease double precision,
    marked boolean NOT NULL,
    happened boolean NOT NULL,
    receipt bytea,
    evidence text,
    details text,
    claimed_at double precision,
    changed_at double precision NOT NULL
);
INSERT INTO golden.events VALUES ('\x646f6e6500c3a9', 1, 6952648705663557263, 'started', 1, NULL, NULL, 1439960696508258957, NULL, NULL, NULL, 1798218664.160119, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x646f6e6500c3a9', 2, 4635395281147387045, 'receipt', 1, NULL, NULL, 1439960696508258957, '\x7200c3a9', NULL, NULL, 1798218664.161732, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x646f6e6500c3a9', 3, 825050887175233595, 'completed', 1, NULL, NULL, 1439960696508258957, NULL, NULL, NULL, 1798218664.163162, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x676f6e65', 1, 8842189351268466754, 'withdrawn', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1798218664.172116, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x68656c64', 1, 1517298835142852308, 'started', 1, '\x73686f70', NULL, 6341755897733610923, NULL, NULL, NULL, 1798218664.17805, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x68656c64', 2, 2194151086797683437, 'marked', 1, '\x73686f70', NULL, 6341755897733610923, NULL, NULL, NULL, 1798218664.17941, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x68656c64', 3, 2680890016394158134, 'interrupted', 1, '\x73686f70', NULL, 6341755897733610923, NULL, '{"version":1,"kind":"error","effect":"may_have_committed","cleanup":{"context_closed":true,"resources_reclaimed":true,"evidence_finalized":true},"attempt":{"operation":"held","number":1,"scope":"shop"},"causes":[{"name":"OSError","stack":["/tmp/pg_golden.py:16 in <module>"]}]}', 'structured_failure', 1798218664.180908, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x6c6561736564', 1, 187742579564618051, 'started', 1, NULL, NULL, 8499235813863324601, NULL, NULL, NULL, 1798218664.182349, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x6d61726b6564', 1, 8132463543804496182, 'started', 1, NULL, NULL, 7091719787776863338, NULL, NULL, NULL, 1798218664.183219, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x6d61726b6564', 2, 2077597014633916471, 'marked', 1, NULL, NULL, 7091719787776863338, NULL, NULL, NULL, 1798218664.183878, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x7265616479', 1, 6829990022882170935, 'started', 1, NULL, NULL, 517846490096705752, NULL, NULL, NULL, 1798218664.184481, '\x776f726b65722d31', 4242);
INSERT INTO golden.events VALUES ('\x7265616479', 2, 7633992353340015881, 'interrupted', 1, NULL, NULL, 517846490096705752, NULL, '{"version":1,"kind":"error","effect":"interrupted_before_external_effect","cleanup":{"context_closed":true,"resources_reclaimed":true,"evidence_finalized":true},"attempt":{"operation":"ready","number":1},"causes":[{"name":"OSError","stack":["/tmp/wt/pg/tests/support/journals.py:22 in fail"]}]}', NULL, 1798218664.185239, '\x776f726b65722d31', 4242);
INSERT INTO golden.journal VALUES (true, 1, 0, '00000001', NULL);
INSERT INTO golden.operations VALUES ('\x7072756e6564', 0, 6252830402983826168, 'completed', 1, NULL, NULL, 3055052680294221392, '\x776f726b65722d31', 4242, NULL, true, true, NULL, NULL, NULL, 1798218664.132221, 1798218664.147136);
INSERT INTO golden.operations VALUES ('\x646f6e6500c3a9', 3, 825050887175233595, 'completed', 1, NULL, NULL, 1439960696508258957, '\x776f726b65722d31', 4242, NULL, true, true, '\x7200c3a9', NULL, NULL, 1798218664.160119, 1798218664.163162);
INSERT INTO golden.operations VALUES ('\x676f6e65', 1, 8842189351268466754, 'withdrawn', NULL, NULL, NULL, NULL, NULL, NULL, NULL, false, false, NULL, NULL, NULL, NULL, 1798218664.172116);
INSERT INTO golden.operations VALUES ('\x68656c64', 3, 2680890016394158134, 'quarantined', 1, '\x73686f70', NULL, 6341755897733610923, '\x776f726b65722d31', 4242, NULL, true, false, NULL, '{"version":1,"kind":"error","effect":"may_have_committed","cleanup":{"context_closed":true,"resources_reclaimed":true,"evidence_finalized":true},"attempt":{"operation":"held","number":1,"scope":"shop"},"causes":[{"name":"OSError","stack":["/tmp/pg_golden.py:16 in <module>"]}]}', '{"voidable":true,"held_by":"end"}', 1798218664.17805, 1798218664.180908);
INSERT INTO golden.operations VALUES ('\x6c6561736564', 1, 187742579564618051, 'running', 1, NULL, NULL, 8499235813863324601, '\x776f726b65722d31', 4242, 0.5, false, false, NULL, NULL, NULL, 1798218664.182349, 1798218664.182349);
INSERT INTO golden.operations VALUES ('\x6d61726b6564', 2, 2077597014633916471, 'running', 1, NULL, NULL, 7091719787776863338, '\x776f726b65722d31', 4242, NULL, true, false, NULL, NULL, NULL, 1798218664.183219, 1798218664.183878);
INSERT INTO golden.operations VALUES ('\x7265616479', 2, 7633992353340015881, 'ready', 1, NULL, NULL, 517846490096705752, '\x776f726b65722d31', 4242, NULL, false, false, NULL, '{"version":1,"kind":"error","effect":"interrupted_before_external_effect","cleanup":{"context_closed":true,"resources_reclaimed":true,"evidence_finalized":true},"attempt":{"operation":"ready","number":1},"causes":[{"name":"OSError","stack":["/tmp/wt/pg/tests/support/journals.py:22 in fail"]}]}', NULL, 1798218664.184481, 1798218664.185239);
ALTER TABLE ONLY golden.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (name, revision);
ALTER TABLE ONLY golden.journal
    ADD CONSTRAINT journal_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY golden.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (name);
CREATE INDEX unfinished ON golden.operations USING btree (state, name) WHERE (state <> 'completed'::text);
