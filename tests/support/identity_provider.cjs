// npm's oidc-provider on loopback. It prints its issuer. POST /control changes `state`.
const crypto = require("node:crypto");
const http = require("node:http");
const { createRequire } = require("node:module");
const { pathToFileURL } = require("node:url");

const newKey = () => ({ kid: crypto.randomUUID(), key: crypto.generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey });
const keys = [newKey(), newKey()];
const state = { people: {}, next: "", redirects: [], signer: 0, forge: null, replay: false, down: "", refreshes: 0 };
let lastToken, provider, serve;

// The token with other claims, signed by the key in use or by the one that is not published.
function forged(token, { stranger, ...claims }) {
  const [header, payload] = token.split(".");
  const changed = { ...JSON.parse(Buffer.from(payload, "base64url")), ...claims };
  const signed = `${header}.${Buffer.from(JSON.stringify(changed)).toString("base64url")}`;
  const { key } = keys[stranger ? 1 - state.signer : state.signer];
  return `${signed}.${crypto.sign("sha256", Buffer.from(signed), key).toString("base64url")}`;
}

function build(Provider, issuer) {
  const { kid, key } = keys[state.signer];
  const page = (ctx, form) => { ctx.body = form ?? "done"; };
  const lasting = ["AccessToken", "IdToken", "RefreshToken", "Grant", "Session", "Interaction", "DeviceCode"];
  provider = new Provider(issuer, {
    clients: [{
      client_id: "permafrost",
      client_secret: "dummy+client/secret",
      redirect_uris: state.redirects,
      grant_types: ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
    }],
    jwks: { keys: [{ ...key.export({ format: "jwk" }), kid }] },
    cookies: { keys: ["dummy"] },
    claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
    pkce: { required: () => true },
    rotateRefreshToken: true,
    ttl: Object.fromEntries(lasting.map((kind) => [kind, 3 * 86400])),
    features: {
      devInteractions: { enabled: false },
      revocation: { enabled: true },
      deviceFlow: { enabled: true, userCodeInputSource: page, userCodeConfirmSource: page, successSource: page },
    },
    findAccount: (ctx, sub) => state.people[sub] && { accountId: sub, claims: () => ({ sub, ...state.people[sub] }) },
  });
  provider.use(async (ctx, next) => {
    await next();
    if (ctx.oidc?.params?.grant_type === "refresh_token") state.refreshes += 1;
    if (ctx.body?.device_code) ctx.body.interval = 1;
    if (!ctx.body?.id_token) return;
    if (state.replay) ctx.body.id_token = lastToken;
    lastToken = ctx.body.id_token;
    if (state.forge) ctx.body.id_token = forged(lastToken, state.forge);
  });
  serve = provider.callback();
}

// Whoever is `next` gives their password and consents.
async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId: state.next, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId: state.next }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, state.next ? result : { error: "access_denied" });
}

import(pathToFileURL(createRequire(`${process.argv[2]}/`).resolve("oidc-provider"))).then(({ default: Provider }) => {
  const issuer = () => `http://127.0.0.1:${server.address().port}`;
  const server = http.createServer(async (request, response) => {
    if (request.url === "/control") {
      const change = JSON.parse(Buffer.concat(await request.toArray()));
      Object.assign(state, change);
      if ("signer" in change || "redirects" in change) build(Provider, issuer());
      return response.end(JSON.stringify(state));
    }
    if (state.down && request.url.startsWith(state.down)) return request.socket.destroy();
    return request.url.startsWith("/interaction/") ? interact(request, response) : serve(request, response);
  });
  server.listen(0, "127.0.0.1", () => console.log(issuer()));
});
