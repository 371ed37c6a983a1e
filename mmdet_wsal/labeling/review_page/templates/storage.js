// Persists the session record. IndexedDB reports when a write is durable; localStorage does not.

const storage = {
  // All file:// pages may share one database, and query ids are unique across datasets.
  key: batch.queries[0].id,

  database: new Promise((resolve, reject) => {
    const request = indexedDB.open("mmdet-wsal");
    request.onupgradeneeded = () => request.result.createObjectStore("work");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  }),

  /** Replace the stored record with `transform(storedRecord)` in one transaction. Resolves after the commit. */
  async updateRecord(transform) {
    const transaction = (await this.database).transaction("work", "readwrite", { durability: "strict" });
    const store = transaction.objectStore("work");
    store.get(this.key).onsuccess = ({ target }) => store.put(transform(target.result), this.key);
    await new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: resolve, onabort: reject }));
  },
};
