package conformance

import (
	"context"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fsouza/fake-gcs-server/fakestorage"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

func isParquet(backend string) bool { return backend == "parquet" }

// A lake is a fixture with the place of its files.
type lake struct {
	*fixture
	// files returns all that a reader can see, by name.
	files func() map[string][]byte
	// front, if set, answers the bucket's requests. It may pass them on.
	front *atomic.Pointer[front]
}

type front func(w http.ResponseWriter, r *http.Request, bucket http.Handler)

func TestParquet(t *testing.T) {
	for place, prepare := range map[string]func(*fixture) lake{"directory": inDirectory, "bucket": inBucket} {
		t.Run(place, func(t *testing.T) {
			var l lake
			b := backend{"parquet", func(f *fixture) {
				l = prepare(f)
				f.kept = func(c tideline.Change) tideline.Change {
					c.CommitTime = c.CommitTime.Truncate(time.Microsecond)
					return c
				}
				f.received = func(int) []tideline.Change {
					l.flush()
					return l.changes()
				}
			}}
			runPromises(t, b)
			own := maps.Clone(parquetPromises)
			if place == "bucket" {
				maps.Copy(own, bucketPromises)
			}
			for name, run := range own {
				t.Run(name, func(t *testing.T) {
					newFixture(t, b)
					run(l)
				})
			}
		})
	}
}

func inDirectory(f *fixture) lake {
	f.env.FileRoot = f.TempDir()
	f.config = tideline.SinkConfig{Type: "parquet", Path: "lake"}
	return lake{fixture: f, files: func() map[string][]byte {
		files, root := make(map[string][]byte), os.DirFS(f.env.FileRoot)
		require.NoError(f, fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				files[strings.TrimPrefix(name, "lake/")], err = fs.ReadFile(root, name)
			}
			return err
		}))
		return files
	}}
}

func inBucket(f *fixture) lake {
	bucket, err := fakestorage.NewServerWithOptions(fakestorage.Options{NoListener: true})
	require.NoError(f, err)
	bucket.CreateBucketWithOpts(fakestorage.CreateBucketOpts{Name: "shop"})
	l := lake{fixture: f, front: new(atomic.Pointer[front])}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if front := l.front.Load(); front != nil {
			(*front)(w, r, bucket.HTTPHandler())
		} else {
			bucket.HTTPHandler().ServeHTTP(w, r)
		}
	}))
	f.Cleanup(server.Close)
	f.Setenv("STORAGE_EMULATOR_HOST", server.Listener.Addr().String())
	f.config = tideline.SinkConfig{Type: "parquet", URL: "gs://shop/lake/"}
	l.files = func() map[string][]byte {
		files := make(map[string][]byte)
		listing, err := bucket.ListObjectsWithOptionsPaginated("shop", fakestorage.ListOptions{})
		require.NoError(f, err)
		for _, listed := range listing.Objects {
			object, err := bucket.GetObject("shop", listed.Name)
			require.NoError(f, err)
			files[strings.TrimPrefix(listed.Name, "lake/")] = object.Content
		}
		return files
	}
	return l
}

func (l lake) tryFlush() error { return l.sink().(tideline.BufferedSink).Flush(l.ctx) }

func (l lake) flush() {
	for _, opened := range l.all {
		require.NoError(l, opened.(tideline.BufferedSink).Flush(l.ctx))
	}
}

func (l lake) names() []string { return slices.Sorted(maps.Keys(l.files())) }

func (l lake) answer(with front) { l.front.Store(&with) }

var parquetPromises = map[string]func(lake){
	"nothing shows before a flush, and then one file for each table and day": func(l lake) {
		tomorrow := insert(3, 1, user("Cy", "Rome"))
		tomorrow.CommitTime = tomorrow.CommitTime.AddDate(0, 0, 1)
		l.write(insert(1, 1, user("Ann", "Oslo")), tomorrow)
		l.write(remove(1, 2))
		require.Empty(l, l.names())
		l.flush()
		l.flush()
		require.Regexp(l, `^Users/date=2026-12-01/[\w-]+\.parquet Users/date=2026-12-02/[\w-]+\.parquet$`,
			strings.Join(l.names(), " "))
	},
	"a column that comes, goes or changes its type loses nothing": func(l lake) {
		wider := tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "City", "STRING", "Age", "INT64")
		retyped := tableOf("Users", 1, "Id", "INT64", "Name", "BYTES")
		l.write(insert(1, 1, user("Ann", "Oslo")))
		l.source.tables = []schema.Table{wider}
		l.write(changeOf(wider, tideline.Insert, userKey(2), 2, `{"Name":"Bo","City":null,"Age":"7"}`))
		l.source.tables = []schema.Table{retyped}
		l.write(changeOf(retyped, tideline.Insert, userKey(3), 3, `{"Name":"AP8="}`))
		l.flush()
		var rows []string
		for _, file := range l.files() {
			for _, row := range readParquet(l.T, file) {
				rows = append(rows, string(row.cells["Name"])+string(row.cells["Age"]))
			}
		}
		require.ElementsMatch(l, []string{`"Ann"`, `"Bo""7"`, `"\u0000\ufffd"`}, rows)
	},
	"a row that is partial, late or read says so": func(l lake) {
		late := update(2, 1, user("Bo", "Bern"))
		late.FilledAt, late.Transaction.Sequence = at(5000), "00000012"
		l.write(patch(1, 1, `{"City":null}`), late, asRead(insert(3, 1, user("Cy", "Rome"))))
		l.flush()
		rows := readParquet(l.T, l.files()[l.names()[0]])
		require.Equal(l, `["City"]`, string(rows[0].cells["_written"]))
		require.Equal(l, `"2026-12-01T00:00:00.000005Z"`, string(rows[1].cells["_filled_at"]))
		require.Equal(l, `"12"`, string(rows[1].cells["_sequence"]))
		require.Equal(l, `"9223372036854775807"`, string(rows[2].cells["_sequence"]))
	},
	"a bad change is named, and nothing of its write is kept": func(l lake) {
		table := tableOf("Users", 1, "Id", "INT64", "Sum", "NUMERIC")
		bad := changeOf(table, tideline.Insert, userKey(2), 1, `{"Sum":"`+planted+`"}`)
		err := l.try(insert(1, 1, user("Ann", "Oslo")), bad)
		l.fails(err, tideline.BadChange, `"Sum"`, "NUMERIC")
		require.Equal(l, bad.ID, sink.Classify(err).ChangeID)
		l.delivered(users)
	},
	"a column with a name of the sink's own holds its table": func(l lake) {
		table := tableOf("Odd", 1, "Id", "INT64", "_OP", "STRING")
		l.source.tables = []schema.Table{table}
		l.fails(l.check(), tideline.NeedsOperator, "_op", "source.columns")
		err := l.try(changeOf(table, tideline.Insert, userKey(1), 1, `{}`))
		require.Equal(l, "Odd", sink.Classify(err).Table)
	},
	"the marker has the last watermark": func(l lake) {
		for _, tick := range []int{1000, 2999} {
			require.NoError(l, l.sink().(tideline.WatermarkSink).WriteWatermark(l.ctx, at(tick)))
		}
		require.Equal(l, []string{"_complete.json"}, l.names())
		require.JSONEq(l, `{"through":"2026-12-01T00:00:00.000002Z"}`, string(l.files()["_complete.json"]))
	},
}

var bucketPromises = map[string]func(lake){
	"a flush that fails keeps its changes, and says why": func(l lake) {
		first, second := insert(1, 1, user(planted, "Oslo")), insert(2, 2, user("Bo", "Bern"))
		l.write(first)
		for status, class := range map[int]tideline.ErrorClass{
			http.StatusServiceUnavailable: tideline.Transient, http.StatusTooManyRequests: tideline.Transient,
			http.StatusForbidden: tideline.NeedsOperator, http.StatusNotFound: tideline.NeedsOperator,
			http.StatusPreconditionFailed: tideline.NeedsOperator,
		} {
			l.answer(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { w.WriteHeader(status) })
			l.fails(l.tryFlush(), class, `"shop"`)
			l.fails(l.check(), class, `"shop"`)
		}
		l.write(second)
		l.front.Store(nil)
		l.delivered(users, first, second)
	},
	"a lost answer gives no second file": func(l lake) {
		change := insert(1, 1, user("Ann", "Oslo"))
		l.write(change)
		l.answer(func(w http.ResponseWriter, r *http.Request, bucket http.Handler) {
			bucket.ServeHTTP(httptest.NewRecorder(), r)
			w.WriteHeader(http.StatusBadGateway)
		})
		l.fails(l.tryFlush(), tideline.Transient)
		l.front.Store(nil)
		l.delivered(users, change)
	},
	"a flush that hangs ends with its context, and leaves no file": func(l lake) {
		change := insert(1, 1, user("Ann", "Oslo"))
		l.write(change)
		ctx, cancel := context.WithCancel(l.ctx)
		l.answer(func(http.ResponseWriter, *http.Request, http.Handler) {
			cancel()
			panic(http.ErrAbortHandler)
		})
		require.Error(l, l.sink().(tideline.BufferedSink).Flush(ctx))
		require.Empty(l, l.names())
		l.front.Store(nil)
		l.delivered(users, change)
	},
}
