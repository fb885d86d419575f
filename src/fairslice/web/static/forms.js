// Sends each form without leaving the page, so that an error costs no typing.
"use strict";

const NEEDS_CONFIRMATION = 428;

function showProblem(form, { field, message, seen }) {
  const input = field ? form.elements.namedItem(field) : null;
  const note = Object.assign(document.createElement("output"), { className: "problem", textContent: message });
  note.setAttribute("role", "alert");
  if (!input || input.type === "hidden") return form.append(note);
  input.after(note);
  input.setAttribute("aria-invalid", "true");
  // The viewer has now been shown the other value, and may replace it.
  if (seen !== null) form.elements.namedItem(`was:${field}`).value = seen;
}

// Returns whether the page is being left.
async function send(form, body) {
  // The viewer may have signed in again since the page was loaded.
  const key = await fetch(`${root.dataset.prefix}/form-key`);
  document.getElementById("signed-out").hidden = !isSignIn(key);
  if (isSignIn(key)) return showProblem(form, { message: "You are signed out, so nothing was done." });
  body.set("key", await key.text());
  const response = await fetch(form.getAttribute("action"), { method: "POST", body, headers: { Accept: "application/json" } });
  if (response.redirected) {
    location.assign(response.url);
    return true;
  }
  if (response.ok) {
    const preview = (await pageOf(response)).getElementById("preview");
    document.getElementById("preview").replaceWith(preview);
    return preview.focus();
  }
  const problems = await response.json();
  if (response.status === NEEDS_CONFIRMATION) {
    body.set("confirmed", "true");
    return confirm(problems[0].message) && send(form, body);
  }
  for (const problem of problems) showProblem(form, problem);
  form.querySelector("[aria-invalid]")?.focus();
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post" || "native" in form.dataset) return;
  event.preventDefault();
  if (form.isSending || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.isSending = true;
  for (const note of form.querySelectorAll("output")) note.remove();
  for (const input of form.querySelectorAll("[aria-invalid]")) input.removeAttribute("aria-invalid");
  const noAnswer = { message: "The server did not answer. See whether it was done before you try again." };
  const body = new URLSearchParams(new FormData(form, event.submitter));
  form.isSending = await send(form, body).catch(() => showProblem(form, noAnswer));
});

// A page that Back restores must take forms again.
addEventListener("pageshow", () => [...document.forms].forEach((form) => (form.isSending = false)));

// A preview is of what the form held when it was asked for.
addEventListener("input", (event) => {
  const preview = document.getElementById("preview");
  if (preview && event.target.name !== "reason") preview.replaceChildren();
});

// There is always one empty row for a new budget.
addEventListener("input", (event) => {
  const row = event.target.closest("tr[data-new]:last-child");
  if (!row) return;
  const blank = document.getElementById("new-row").content.firstElementChild.cloneNode(true);
  const number = (blank.dataset.new = Number(row.dataset.new) + 1);
  for (const input of blank.querySelectorAll("[name]")) input.name = input.name.replace(/\d+$/, number);
  row.after(blank);
});
