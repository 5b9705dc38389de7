-- Takes the accounts from the present schema back to schema 4, on SQLite or PostgreSQL.
-- "Upgrading", in docs/deploying.md, has the commands that run it.

DELETE FROM ledger WHERE state = 'failed';
UPDATE ledger SET miss = miss + unknown WHERE unknown > 0;
ALTER TABLE ledger DROP COLUMN unknown;
ALTER TABLE ledger DROP COLUMN labels;
ALTER TABLE ledger DROP COLUMN basis;
ALTER TABLE ledger DROP COLUMN hit_saved;
ALTER TABLE ledger DROP COLUMN adjustment;
ALTER TABLE ledger DROP COLUMN failed;
ALTER TABLE ledger DROP COLUMN forecast_cost;
ALTER TABLE ledger DROP COLUMN forecast_saved;
ALTER TABLE ledger DROP COLUMN likely_cost;
ALTER TABLE ledger DROP COLUMN brief_cost;
ALTER TABLE ledger DROP COLUMN unshared_cost;
ALTER TABLE ledger DROP COLUMN conversations;
ALTER TABLE ledger DROP COLUMN tool_calls;
ALTER TABLE ledger DROP COLUMN tool_errors;
ALTER TABLE ledger DROP COLUMN refused;
ALTER TABLE ledger DROP COLUMN expected_tokens;
ALTER TABLE ledger DROP COLUMN expected_cost;
DROP TABLE adjustments;
ALTER TABLE audit DROP COLUMN team;
ALTER TABLE audit DROP COLUMN former_team;
DELETE FROM keys WHERE id LIKE 'token-%';
DELETE FROM settings WHERE name = 'config';

CREATE TABLE totals_4 (
    bucket BIGINT NOT NULL,
    key TEXT NOT NULL, developer TEXT NOT NULL, team TEXT NOT NULL, payer TEXT NOT NULL,
    upstream TEXT NOT NULL, model TEXT NOT NULL, kind TEXT NOT NULL, cause TEXT NOT NULL,
    client TEXT NOT NULL, session TEXT NOT NULL,
    requests BIGINT NOT NULL, estimated BIGINT NOT NULL,
    hit BIGINT NOT NULL, miss BIGINT NOT NULL, write BIGINT NOT NULL, output BIGINT NOT NULL,
    searches BIGINT NOT NULL, cost BIGINT NOT NULL, other_cost BIGINT NOT NULL,
    peak_cost BIGINT NOT NULL, avoidable_tokens BIGINT NOT NULL, avoidable_cost BIGINT NOT NULL,
    proxy_saved BIGINT NOT NULL, keepalive_saved BIGINT NOT NULL, unpriced BIGINT NOT NULL,
    PRIMARY KEY (bucket, key, developer, team, payer, upstream, model, kind, cause, client, session)
);
INSERT INTO totals_4
SELECT bucket, key, developer, team, payer, upstream, model, kind, cause, client, session,
    sum(requests), sum(estimated), sum(hit), sum(miss + unknown), sum(write), sum(output), sum(searches),
    sum(cost_micro * 1000000 + cost_pico),
    sum(other_cost_micro * 1000000 + other_cost_pico),
    sum(peak_cost_micro * 1000000 + peak_cost_pico),
    sum(avoidable_tokens),
    sum(avoidable_cost_micro * 1000000 + avoidable_cost_pico),
    sum(proxy_saved_micro * 1000000 + proxy_saved_pico),
    sum(keepalive_saved_micro * 1000000 + keepalive_saved_pico),
    sum(unpriced)
FROM totals
GROUP BY bucket, key, developer, team, payer, upstream, model, kind, cause, client, session;
DROP TABLE totals;
ALTER TABLE totals_4 RENAME TO totals;

DROP TABLE booked;
CREATE TABLE booked (
    upstream TEXT NOT NULL, model TEXT NOT NULL, tokens BIGINT NOT NULL, other BIGINT NOT NULL,
    PRIMARY KEY (upstream, model)
);
INSERT INTO booked
SELECT upstream, model, sum(cost - other_cost), sum(other_cost)
FROM totals WHERE payer = 'org' GROUP BY upstream, model;
