// Links the panel's modules in the browser, so that they need neither a build step nor a server.

/**
 * @param {Record<string, string>} sources Each module's text, by file name. Imports must not form a cycle.
 * @param {string} entry
 */
export async function load(sources, entry) {
  /** @type {Map<string, string>} */
  const urls = new Map();

  /** @type {(name: string) => string} */
  const urlOf = (name) => {
    let url = urls.get(name);
    if (!url) {
      const linked = sources[name].replace(/ from "\.\/([\w-]+\.js)";/g, (_, other) => ` from "${urlOf(other)}";`);
      url = URL.createObjectURL(new Blob([linked], { type: "text/javascript" }));
      urls.set(name, url);
    }
    return url;
  };

  try {
    return await import(urlOf(entry));
  } finally {
    for (const url of urls.values()) URL.revokeObjectURL(url);
  }
}
