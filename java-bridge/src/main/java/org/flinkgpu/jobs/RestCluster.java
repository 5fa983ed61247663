package org.flinkgpu.jobs;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ExecutionException;
import org.apache.flink.api.common.JobID;
import org.apache.flink.client.deployment.ClusterClientFactory;
import org.apache.flink.client.deployment.ClusterDescriptor;
import org.apache.flink.client.deployment.DefaultClusterClientServiceLoader;
import org.apache.flink.client.program.rest.RestClusterClient;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.DeploymentOptions;
import org.apache.flink.configuration.RestOptions;
import org.apache.flink.configuration.SecurityOptions;
import org.apache.flink.runtime.rest.HttpMethodWrapper;
import org.apache.flink.runtime.rest.messages.EmptyMessageParameters;
import org.apache.flink.runtime.rest.messages.EmptyRequestBody;
import org.apache.flink.runtime.rest.messages.ResponseBody;
import org.apache.flink.runtime.rest.messages.RuntimeMessageHeaders;
import org.apache.flink.runtime.util.EnvironmentInformation;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.annotation.JsonCreator;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.netty4.io.netty.handler.codec.http.HttpResponseStatus;
import org.apache.flink.util.ExceptionUtils;
import org.flinkgpu.GpuException;

/** A session cluster, through Flink's own client, so that its TLS and retry options apply. */
public final class RestCluster implements Cluster {
  private final Configuration connection;
  private final RestClusterClient<?> client;

  public RestCluster(Configuration connection) {
    this.connection = connection;
    try {
      ClusterClientFactory<Object> factory =
          new DefaultClusterClientServiceLoader().getClusterClientFactory(connection);
      try (ClusterDescriptor<Object> descriptor = factory.createClusterDescriptor(connection)) {
        client =
            (RestClusterClient<?>)
                descriptor.retrieve(factory.getClusterId(connection)).getClusterClient();
      }
    } catch (Exception failure) {
      throw unreachable(failure);
    }
  }

  /** The JSON that the REST endpoint has at {@code path}. */
  public JsonNode ask(String path) {
    try {
      Reply reply =
          client
              .sendRequest(
                  new Get(path),
                  EmptyMessageParameters.getInstance(),
                  EmptyRequestBody.getInstance())
              .get();
      if (reply == null) { // As from a TLS endpoint, which redirects a plain request.
        throw unreachable(new IOException("The reply is empty"));
      }
      return reply.json;
    } catch (ExecutionException failure) {
      throw unreachable(failure);
    } catch (InterruptedException interruption) {
      Thread.currentThread().interrupt();
      throw unreachable(interruption);
    }
  }

  /** Also refuses a cluster of another Flink, which could not read this client's jobs. */
  @Override
  public Configuration settings() {
    String theirs = ask("/overview").path("flink-version").asText();
    String ours = EnvironmentInformation.getVersion();
    if (!release(theirs).equals(release(ours))) {
      throw GpuException.setup(
          String.format(
              "The cluster%s runs Flink %s, and this client %s. Give the client Flink %s too, as"
                  + " with pip install \"apache-flink==%s.*\".",
              address(), theirs, ours, release(theirs), release(theirs)));
    }
    Configuration settings = new Configuration();
    ask("/jobmanager/config")
        .forEach(
            entry -> settings.setString(entry.get("key").asText(), entry.get("value").asText()));
    return settings;
  }

  @Override
  public Slots slots() {
    JsonNode overview = ask("/overview");
    return new Slots(overview.get("slots-total").asInt(), overview.get("slots-available").asInt());
  }

  @Override
  public List<Tasks> tasks(JobID job) {
    JsonNode details = ask("/jobs/" + job);
    List<Tasks> vertices = new ArrayList<>();
    for (JsonNode vertex : details.path("vertices")) {
      JsonNode counts = vertex.path("tasks");
      long end = vertex.path("end-time").asLong();
      vertices.add(
          new Tasks(
              vertex.path("name").asText(),
              counts.path("DEPLOYING").asInt()
                  + counts.path("INITIALIZING").asInt()
                  + counts.path("RUNNING").asInt(),
              counts.path("FINISHED").asInt(),
              end > 0 ? Math.max(0, details.path("now").asLong() - end) : -1));
    }
    return vertices;
  }

  @Override
  public void close() {
    client.close();
  }

  private static String release(String version) {
    return version.replaceFirst("^(\\d+\\.\\d+).*", "$1");
  }

  private String address() {
    return "remote".equals(connection.get(DeploymentOptions.TARGET))
        ? " at " + connection.get(RestOptions.ADDRESS) + ":" + connection.get(RestOptions.PORT)
        : "";
  }

  private GpuException unreachable(Exception failure) {
    Throwable cause =
        ExceptionUtils.findThrowable(failure, each -> each.getCause() == null).orElse(failure);
    String advice =
        SecurityOptions.isRestSSLEnabled(connection)
            ? "that it uses TLS, and the security.ssl.rest options."
            : "and that it runs. If it uses TLS, set security.ssl.rest.enabled and the trust store.";
    return GpuException.setup(
        String.format(
            "The cluster%s cannot be asked: %s.%nCheck its address, %s",
            address(), cause.toString().lines().findFirst().orElse(""), advice));
  }

  static final class Reply implements ResponseBody {
    private final JsonNode json;

    @JsonCreator(mode = JsonCreator.Mode.DELEGATING)
    Reply(JsonNode json) {
      this.json = json;
    }
  }

  private record Get(String getTargetRestEndpointURL)
      implements RuntimeMessageHeaders<EmptyRequestBody, Reply, EmptyMessageParameters> {
    @Override
    public HttpMethodWrapper getHttpMethod() {
      return HttpMethodWrapper.GET;
    }

    @Override
    public Class<EmptyRequestBody> getRequestClass() {
      return EmptyRequestBody.class;
    }

    @Override
    public Class<Reply> getResponseClass() {
      return Reply.class;
    }

    @Override
    public HttpResponseStatus getResponseStatusCode() {
      return HttpResponseStatus.OK;
    }

    @Override
    public EmptyMessageParameters getUnresolvedMessageParameters() {
      return EmptyMessageParameters.getInstance();
    }

    @Override
    public String getDescription() {
      return getTargetRestEndpointURL;
    }
  }
}
