// The certified OpenID provider oidc-provider, on loopback. Any name signs in, with any password.
const { createServer } = require("node:http");
const Provider = require("oidc-provider").default;

const server = createServer().listen(0, "127.0.0.1", () => {
  // Another host name than the dashboard's, so that the browser treats it as another site.
  const issuer = `http://localhost:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: JSON.parse(process.argv[2]),
    pkce: { required: () => true },
    claims: { profile: ["preferred_username"], email: ["email"] },
    conformIdTokenClaims: false,
    cookies: { keys: ["for tests"] },
    findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: id, preferred_username: id }) }),
  });
  server.on("request", provider.callback());
  console.log(issuer);
});
