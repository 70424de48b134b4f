// The real oidc-provider on loopback. Its arguments are its node_modules, its port, and a JSON file with its keys and accounts.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [modules, port, file] = process.argv.slice(2);
const { default: Provider } = await import(pathToFileURL(createRequire(`${modules}/`).resolve("oidc-provider")));
const settings = () => JSON.parse(readFileSync(file, "utf8"));
const machine = { client_secret: "secret", grant_types: ["client_credentials"], redirect_uris: [], response_types: [] };
// Its own pages would fetch a font from the internet.
const plain = (context, form = "") => {
  context.body = `<!DOCTYPE html><body>${form}<button id="go" form="op.deviceInputForm">Go</button>`;
};

const provider = new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys: settings().keys },
  cookies: { keys: ["only for tests"] },
  clients: [
    {
      client_id: "asofdb",
      application_type: "native",
      token_endpoint_auth_method: "none",
      grant_types: ["authorization_code", "urn:ietf:params:oauth:grant-type:device_code"],
      redirect_uris: ["http://127.0.0.1/sign-in/callback"],
    },
    { client_id: "billing", ...machine },
    { client_id: "anna@example.com", ...machine },
  ],
  claims: { email: ["email", "email_verified"], groups: ["groups"] },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...settings().accounts[sub] }) }),
  extraTokenClaims: (_, token) => settings().accounts[token.accountId ?? token.clientId],
  pkce: { required: () => true },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    deviceFlow: { enabled: true, userCodeInputSource: plain, userCodeConfirmSource: plain, successSource: plain },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({ audience, scope: "all", accessTokenFormat: "jwt" }),
    },
  },
});

// Whoever the file names is at the keyboard, and agrees to all.
provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const { params } = await provider.interactionDetails(context.req, context.res);
  const accountId = settings().present;
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (params.resource) grant.addResourceScope(params.resource, "all");
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});
provider.listen(Number(port), "127.0.0.1");
