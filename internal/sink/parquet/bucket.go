package parquet

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strings"
	"time"

	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"
	storage "google.golang.org/api/storage/v1"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

const (
	// uploadTimeout lets the largest file through at 1 MiB a second, and ends an upload that hangs.
	uploadTimeout = 5 * time.Minute
	role          = "roles/storage.objectUser"
)

// permissions are what the sink needs. To replace the marker is to delete it.
var permissions = []string{"storage.objects.create", "storage.objects.delete"}

// A bucket is a store on Cloud Storage.
type bucket struct {
	api          *storage.Service
	name, prefix string
	resource     cloud.Resource
}

func openBucket(ctx context.Context, url string) (b *bucket, err error) {
	b = new(bucket)
	b.name, b.prefix, _ = strings.Cut(strings.TrimPrefix(url, "gs://"), "/")
	b.resource = cloud.Resource{Kind: "bucket", Name: b.name, Role: role}
	options := []option.ClientOption{option.WithScopes(storage.DevstorageReadWriteScope)}
	if host := os.Getenv("STORAGE_EMULATOR_HOST"); host != "" {
		endpoint := "http://" + strings.TrimPrefix(host, "http://") + "/storage/v1/"
		options = []option.ClientOption{option.WithEndpoint(endpoint), option.WithoutAuthentication()}
	}
	if b.api, err = storage.NewService(context.WithoutCancel(ctx), options...); err != nil {
		return nil, b.resource.NoClient(err)
	}
	return b, nil
}

// insert sends the content in one request, as it comes. The object appears only if all of it does.
func (b *bucket) insert(name, contentType string, content io.Reader) *storage.ObjectsInsertCall {
	object := &storage.Object{Name: path.Join(b.prefix, name), CacheControl: "no-cache"}
	return b.api.Objects.Insert(b.name, object).
		Media(content, googleapi.ChunkSize(0), googleapi.ContentType(contentType))
}

func (b *bucket) create(ctx context.Context, name string, content func(io.Writer) error) error {
	ctx, cancel := context.WithTimeout(ctx, uploadTimeout)
	defer cancel()
	body, feed := io.Pipe()
	fed := make(chan struct{})
	go func() {
		defer close(fed)
		feed.CloseWithError(content(feed))
	}()
	_, err := b.insert(name, "application/vnd.apache.parquet", body).IfGenerationMatch(0).Context(ctx).Do()
	_ = body.Close() // which never fails
	<-fed
	if failure, ok := errors.AsType[*googleapi.Error](err); ok && failure.Code == http.StatusPreconditionFailed {
		// An earlier try may have stored it, and lost the answer. A policy can give this status too.
		if _, missing := b.api.Objects.Get(b.name, path.Join(b.prefix, name)).Context(ctx).Do(); missing == nil {
			return nil
		}
	}
	return b.classify(err)
}

func (b *bucket) replace(ctx context.Context, name string, content []byte) error {
	_, err := b.insert(name, "application/json", bytes.NewReader(content)).Context(ctx).Do()
	return b.classify(err)
}

func (b *bucket) check(ctx context.Context) error {
	if _, err := b.api.Objects.List(b.name).Prefix(b.prefix).MaxResults(1).Context(ctx).Do(); err != nil {
		return b.classify(err)
	}
	// Only a warning, since a grant on the prefix alone does not show here.
	granted, err := b.api.Buckets.TestIamPermissions(b.name, permissions).Context(ctx).Do()
	if err == nil && len(granted.Permissions) < len(permissions) {
		return sink.Warning(fmt.Sprintf("the worker seems unable to write to bucket %q; grant it %s", b.name, role))
	}
	return nil
}

func (b *bucket) classify(err error) error {
	failure, answered := errors.AsType[*googleapi.Error](err)
	switch {
	case !answered, failure.Code >= http.StatusInternalServerError, failure.Code == http.StatusRequestTimeout:
		return b.resource.Classify(err)
	case failure.Code == http.StatusTooManyRequests:
		return &tideline.SinkError{
			Class:    tideline.Transient,
			SlowDown: true,
			Err:      err,
			Hint:     fmt.Sprintf("bucket %q is limiting its rate; delivery resumes by itself", b.name),
		}
	case failure.Code == http.StatusUnauthorized:
		return sink.NeedsOperator(err, "the worker's credentials were refused for bucket %q; renew them", b.name)
	case failure.Code == http.StatusForbidden:
		return sink.NeedsOperator(err, "the worker may not write to bucket %q; grant it %s", b.name, role)
	case failure.Code == http.StatusNotFound:
		return sink.NeedsOperator(err, "bucket %q does not exist; create it", b.name)
	default:
		return sink.NeedsOperator(err, "bucket %q refuses a request with status %d; `tideline status` shows why",
			b.name, failure.Code)
	}
}
