"use strict";
const every = 5000;
const byId = (id) => document.getElementById(id);
let latest = 0;

// The tab's icon has the colour of the status, for a tab that is too narrow for its title.
function paintIcon() {
	const colour = getComputedStyle(byId("stale").textContent ? byId("stale") : byId("status")).getPropertyValue("--fill").trim();
	const svg = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2"><circle cx="1" cy="1" r=".8" fill="${colour}"/></svg>`;
	byId("icon").href = "data:image/svg+xml," + encodeURIComponent(svg);
}

function markStale(problem) {
	const warning = `${problem}. These figures are out of date.`;
	if (byId("stale").textContent !== warning) byId("stale").textContent = warning;
	document.title = `${problem} · Budgets`;
	byId("status").className = "status trouble";
	byId("status").replaceChildren(byId("headline"));
	byId("headline").textContent = "The present state is not known";
	paintIcon();
}

// Returns a function that scrolls back to what the reader is looking at now.
function holdPlace() {
	const places = [...document.querySelectorAll("main > section, main .panel[id], main .limit")]
		.map((part) => ({ id: part.id, top: part.getBoundingClientRect().top }));
	const place = places.find(({ top }) => top >= 0 && top < innerHeight) ?? places.findLast(({ top }) => top < 0);
	return () => {
		if (scrollY > 0 && byId(place?.id)) scrollBy(0, byId(place.id).getBoundingClientRect().top - place.top);
	};
}

// Puts the sections of a newer page in place. One with selected text waits, dimmed, unless it is the status.
function show(fresh) {
	const restorePlace = holdPlace(), focused = document.activeElement, selection = getSelection();
	const focusedLink = focused.getAttribute("href"), focusedSection = focused.closest("section")?.id;
	for (const details of document.querySelectorAll("details")) fresh.getElementById(details.id)?.toggleAttribute("open", details.open);
	const sections = [...fresh.getElementById("live").children];
	for (const old of [...byId("live").children]) if (!fresh.getElementById(old.id)) old.remove();
	let before;
	for (const section of sections) {
		const old = byId(section.id);
		if (!old) before.after(section);
		else if (old.isEqualNode(section));
		else if (section.id !== "status" && !selection.isCollapsed && selection.containsNode(old, true)) old.classList.add("held");
		else old.replaceWith(section);
		before = byId(section.id);
	}
	byId("stale").textContent = "";
	byId("updated").textContent = fresh.getElementById("updated").textContent;
	document.title = fresh.title;
	paintIcon();
	if (!focused.isConnected) {
		const sameLink = [...byId(focusedSection)?.querySelectorAll("a") ?? []].find((a) => a.getAttribute("href") === focusedLink);
		(byId(focused.id) ?? sameLink)?.focus({ preventScroll: true });
	}
	restorePlace();
}

async function refresh() {
	const turn = ++latest;
	const stale = (problem) => turn === latest && markStale(problem);
	const late = setTimeout(stale, 2 * every, "The gateway does not answer");
	try {
		// Not location.href: fetch refuses a URL that has a password in it.
		const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(12 * every) });
		const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
		if (!fresh.getElementById("live")) stale(`The gateway answers ${response.status} in place of this page`);
		else if (turn === latest) show(fresh);
	} catch {
		stale("The gateway does not answer");
	}
	clearTimeout(late);
	// This goes on in a hidden tab too, since its title and icon are still seen.
	if (turn === latest) setTimeout(() => turn === latest && refresh(), every);
}
setTimeout(() => latest === 0 && refresh(), every);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
paintIcon();

document.addEventListener("click", (event) => {
	const copy = event.target.closest(".command button");
	if (copy) {
		// navigator.clipboard is missing on a page that is served over plain HTTP.
		getSelection().selectAllChildren(copy.previousElementSibling);
		if (document.execCommand("copy")) {
			copy.textContent = "Copied";
			getSelection().removeAllRanges();
		}
	}
	const choice = event.target.closest("#history nav a");
	if (!choice || event.ctrlKey || event.metaKey || event.shiftKey) return;
	event.preventDefault();
	history.replaceState(null, "", choice.search);
	refresh();
});
