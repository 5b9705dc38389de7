// Holds this tab's credential, and makes every request. Ending it aborts all that it asked for.

const RENEW_EARLY = 0.25; // of a signed-in key's life
const RENEW_CHECK_MS = 60_000;
const PATIENCE_MS = 60_000;

let held = JSON.parse(sessionStorage.getItem("credential"));
let requests = new AbortController();
let renewing = null;

export class Refusal extends Error {
  constructor(status, message, reply = {}) {
    super(message.replace(/^Permafrost: /, ""));
    Object.assign(this, { status, reply });
  }
}

export const isSignedIn = () => held !== null;
export const isAbort = (error) => error.name === "AbortError";

function store(credential) {
  held = credential;
  if (held) sessionStorage.setItem("credential", JSON.stringify(held));
  else sessionStorage.removeItem("credential");
}

export function hold(credential) {
  requests.abort();
  [requests, renewing] = [new AbortController(), null];
  store(credential);
}

// Gives the reply's text or file, or throws a Refusal. A view that explains its own refusal is a reply.
async function send(route, { body, headers, signal, isFile }) {
  let response, text;
  const limited = AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), ...(signal ? [signal] : [])]);
  try {
    response = await fetch(route, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal: limited });
    text = await (isFile && response.ok ? response.blob() : response.text());
  } catch {
    signal?.throwIfAborted();
    throw new Refusal(0, limited.aborted ? "The service did not answer in time." : "The service cannot be reached.");
  }
  signal?.throwIfAborted();
  const kind = response.headers.get("content-type") ?? "";
  if (response.ok || (response.headers.has("content-security-policy") && text.includes('id="view"'))) return text;
  const reply = kind.includes("json") ? JSON.parse(text) : {};
  throw new Refusal(response.status, reply.error?.message ?? `The service answered with status ${response.status}.`, reply);
}

// The steps of a sign-in, which need no credential.
export const step = async (route, body, signal) => JSON.parse(await send(route, { body, signal }));

export const issued = ({ key, renewal, is_renewable, expires_in }) =>
  ({ key, renewal, renewAt: is_renewable ? Date.now() + 1000 * expires_in * (1 - RENEW_EARLY) : null });

async function renew(signal) {
  try {
    store(issued(await step("signin/renew", { renewal: held.renewal }, signal)));
  } catch (error) {
    if (error.reply?.renewal) store({ ...held, renewal: error.reply.renewal });
    throw error;
  } finally {
    if (!signal.aborted) renewing = null;
  }
}

// Gives the error, if the key is due and could not be renewed.
async function renewIfDue() {
  if (!held?.renewAt || held.renewAt > Date.now()) return null;
  return (renewing ??= renew(requests.signal)).then(() => null, (error) => error);
}

export async function call(route, { body, signal: wanted, isFile } = {}) {
  if (!held) throw new DOMException("Nobody is signed in.", "AbortError");
  const signal = wanted ? AbortSignal.any([requests.signal, wanted]) : requests.signal;
  // While the identity provider is down, the key may have some life left.
  const unrenewed = await renewIfDue();
  signal.throwIfAborted();
  if ([401, 403].includes(unrenewed?.status)) throw new Refusal(401, unrenewed.message);
  try {
    return await send(route, { body, signal, isFile, headers: { authorization: `Bearer ${held.key}` } });
  } catch (error) {
    throw error.status === 401 && unrenewed ? unrenewed : error;
  }
}

export async function release() {
  const renewal = held?.renewal;
  hold(null);
  if (renewal) await step("signin/end", { renewal });
}

// A tab that is out of sight asks for no view, and its key would lapse.
setInterval(renewIfDue, RENEW_CHECK_MS);
