// Keeps each page up to date by fetching it again, and patching its parts marked data-live.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = localStorage.theme = (root.dataset.theme ?? usual) === "dark" ? "light" : "dark";
}

const isSignIn = (response) => response.redirected && new URL(response.url).pathname === `${root.dataset.prefix}/sign-in`;
const isAtEnd = (part) => part.scrollTop + part.clientHeight >= part.scrollHeight - 8;

// What the viewer has typed or selected, and the errors that answer it, are not in the fresh page.
function mayChange(node) {
  if (node instanceof HTMLOutputElement) return false;
  if (node instanceof Text) return getSelection().isCollapsed || !getSelection().containsNode(node, true);
  return !node.matches?.("[data-typed], input:focus, select:focus");
}

function patch(part, fresh) {
  const follows = part.id === "log";
  // The log's first lines give way to new ones, so it stands still while somebody reads further up.
  if (follows && !isAtEnd(part)) return;
  Idiomorph.morph(part, fresh, {
    callbacks: {
      beforeNodeMorphed: mayChange,
      beforeNodeRemoved: (node) => !(node instanceof HTMLOutputElement),
      beforeAttributeUpdated: (name) => name !== "open",
    },
  });
  if (follows) part.scrollTop = part.scrollHeight;
}

async function pageOf(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function refresh() {
  const source = document.querySelector("[data-source]")?.dataset.source ?? location.href;
  const response = await fetch(source, { signal: AbortSignal.timeout(20000) });
  document.getElementById("signed-out").hidden = !isSignIn(response);
  if (isSignIn(response)) return document.querySelector("[data-typed]") || location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = await pageOf(response);
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) patch(part, fresh);
  }
}

async function keepFresh() {
  for (;;) {
    await new Promise((wake) => setTimeout(wake, document.querySelector("[data-soon]") ? 1000 : 5000));
    if (document.hidden || !document.querySelector("[data-live]")) continue;
    const hasFailed = await refresh().then(() => false, () => true);
    document.getElementById("stale").hidden = !hasFailed;
  }
}

// The server knows neither the viewer's time zone nor the part of the address after the #.
function completeSignIn({ elements: { next, time_zone } }) {
  time_zone.value = Intl.DateTimeFormat().resolvedOptions().timeZone;
  if (!next.value.includes("#")) next.value += location.hash;
  const provider = document.getElementById("provider");
  if (provider) provider.search = new URLSearchParams({ next: next.value, time_zone: time_zone.value });
}

addEventListener("input", (event) => (event.target.dataset.typed = ""));

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").onclick = switchTheme;
  document.getElementById("back")?.addEventListener("click", () => history.back());
  const signIn = document.getElementById("sign-in");
  if (signIn) completeSignIn(signIn);
  const log = document.getElementById("log");
  if (log) log.scrollTop = log.scrollHeight;
  keepFresh();
});
