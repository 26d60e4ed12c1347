// A certified OpenID Connect provider on loopback: provider.js CALLBACK_URL CLIENT_SECRET
// It prints its address. Anyone can sign on, as NAME+GROUP+GROUP.

import { createServer } from "node:http";
import Provider from "oidc-provider";

const [callback, secret] = process.argv.slice(2);
const server = createServer().listen(0, "127.0.0.1");
await new Promise((listening) => server.on("listening", listening));
const issuer = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(issuer, {
  clients: [{ client_id: "aw-serve", client_secret: secret, redirect_uris: [callback] }],
  claims: { email: ["email", "email_verified"], profile: ["preferred_username"], groups: ["groups"] },
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } },
  findAccount(_, sub) {
    const [name, ...groups] = sub.split("+");
    return { accountId: sub, claims: () => ({ sub, email: `${name}@shop.example`, email_verified: true, preferred_username: name, groups }) };
  },
});

const serve = provider.callback();
server.on("request", async (request, response) => {
  if (!request.url.startsWith("/interaction/")) return serve(request, response);
  const accountId = new URL(request.url, issuer).searchParams.get("who");
  if (!accountId) return response.setHeader("Content-Type", "text/html").end("<form><label>Who <input name=who></label></form>");
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
});
console.log(`issuer ${issuer}`);
