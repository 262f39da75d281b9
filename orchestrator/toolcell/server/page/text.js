// Showing text that anyone may have written, so that it reads as what it is.

// In any text: control characters, and the marks that reorder or smuggle text.
const ACTIVE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;

// In what a person must judge: all that shows as nothing, or as a plain space.
const UNSEEN = String.raw`[[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]--[ \t\n]]`;
const RIGHT_TO_LEFT = String.raw`[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]`;
const LETTER = String.raw`[[${RIGHT_TO_LEFT}&&[\p{L}\p{M}]]--${UNSEEN}]`;
const SPECIAL = new RegExp(
  String.raw`(?<unseen>${UNSEEN})|${LETTER}+(?: ${LETTER}+)*|[${RIGHT_TO_LEFT}&&\p{Nd}]+|${RIGHT_TO_LEFT}`,
  "gv",
);
const MAX_MARKS = 5000;

function spell(character) {
  const code = character.codePointAt(0).toString(16);
  return code.length > 2 ? `\\u{${code}}` : `\\x${code.padStart(2, "0")}`;
}

export function visible(text) {
  return text.replaceAll("\r\n", "\n").replace(ACTIVE, spell);
}

/**
 * Nodes in which each unseen character is a labelled mark. Right-to-left words are set apart, or they would
 * change the order of the numbers and signs around them.
 */
export function exact(text) {
  const nodes = new DocumentFragment();
  let [done, marks] = [0, 0];
  for (const { 0: found, index, groups } of text.matchAll(SPECIAL)) {
    if (++marks > MAX_MARKS) break;
    const node = document.createElement(groups.unseen ? "mark" : "bdi");
    node.textContent = groups.unseen ? `U+${found.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}` : found;
    nodes.append(text.slice(done, index), node);
    done = index + found.length;
  }
  nodes.append(text.slice(done).replace(SPECIAL, (found) => Array.from(found, spell).join("")));
  return nodes;
}
