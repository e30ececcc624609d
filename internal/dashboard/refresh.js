"use strict";
const every = 5000;
const byId = (id) => document.getElementById(id);
const wanted = () => byId("auto").checked && !document.hidden;
let latest = 0;

// Draws the server's present page in place, and keeps what the reader has open and focused.
async function refresh() {
	const turn = ++latest;
	let fresh, problem;
	try {
		// Not location.href: fetch refuses a URL that has a password in it.
		const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(3 * every) });
		fresh = new DOMParser().parseFromString(await response.text(), "text/html");
		if (!fresh.getElementById("live")) problem = `the server answered ${response.status}`;
	} catch {
		problem = "the server does not answer";
	}
	if (turn !== latest) return;
	const warning = problem ? `These figures are out of date: ${problem}.` : "";
	if (byId("stale").textContent !== warning) byId("stale").textContent = warning;
	if (problem) return;

	document.title = fresh.title;
	byId("updated").textContent = fresh.getElementById("updated").textContent;
	for (const open of document.querySelectorAll("details[open]")) fresh.getElementById(open.id)?.setAttribute("open", "");
	if (byId("live").isEqualNode(fresh.getElementById("live"))) return;
	const focused = document.activeElement.id;
	byId("live").replaceWith(fresh.getElementById("live"));
	byId(focused)?.focus({ preventScroll: true });
}

async function keepFresh() {
	// A refresh would drop a selection that the reader is about to copy.
	if (wanted() && getSelection().isCollapsed) await refresh();
	setTimeout(keepFresh, every);
}
setTimeout(keepFresh, every);
document.addEventListener("visibilitychange", () => wanted() && refresh());
byId("auto").addEventListener("change", () => wanted() && refresh());
byId("refreshing").hidden = false;

document.addEventListener("click", (event) => {
	const link = event.target.closest("nav a");
	if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
	event.preventDefault();
	history.replaceState(null, "", link.search);
	refresh();
});
